import csv
import datetime
import io

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.base.errors import InputError
from fedsim.data.formats.cells import CellSplitter
from fedsim.data.notes import Notes

RECORDS = [
    ("Anna Smith, 34, was seen on Monday.", "1"),
    ("Bob has a cough; he stays at home.", "0"),
    ('She said "no" to the offer.', "1"),
    ("The claim was paid in full.", "0"),
]


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    out = io.BytesIO()
    book.save(out)
    return out.getvalue()


HEADER = ("text", "label")
LAYOUTS = {
    "header": [HEADER, *RECORDS],
    "no header": RECORDS,
    "label first": [row[::-1] for row in RECORDS],
    "header case and spaces": [(" Text ", "LABEL "), *RECORDS],
    "unknown names": [("what happened", "outcome"), *RECORDS],
    "Chinese names": [("内容", "类别"), *RECORDS],
    "title": [("Cases, March",), (), HEADER, *RECORDS],
    "padded title": [("Cases", ""), ("", ""), HEADER, *RECORDS],
    "title and no header": [("Cases",), (), *RECORDS],
    "title and unknown names": [("Cases",), ("what happened", "outcome"), *RECORDS],
    "export details": [("Exported", "2024-01-01"), ("Category", "all"), (), HEADER, *RECORDS],
    "empty rows": [HEADER, RECORDS[0], (), ("", ""), *RECORDS[1:], ("", "")],
    "float labels": [HEADER, *((text, f"{label}.0") for text, label in RECORDS)],
    "index column": [("", *HEADER), *((number, *row) for number, row in enumerate(RECORDS))],
    "numbered, no header": [(number, *row) for number, row in enumerate(RECORDS, 1)],
    "trailing delimiter": [(*row, "") for row in (HEADER, *RECORDS)],
    "repeated header": [HEADER, *RECORDS[:2], HEADER, *RECORDS[2:]],
    "totals": [HEADER, *RECORDS, ("Total", 2)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_delimited_layouts(pairs, layout, delimiter):
    assert pairs(table(LAYOUTS[layout], delimiter=delimiter)) == RECORDS
    assert pairs(table(LAYOUTS[layout], delimiter=delimiter, quoting=csv.QUOTE_ALL)) == RECORDS


@pytest.mark.parametrize("layout", LAYOUTS)
def test_workbook_layouts(pairs, layout):
    assert pairs(workbook(cases=LAYOUTS[layout])) == RECORDS


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.lists(st.text('ab ,"\n中', max_size=6), min_size=3, max_size=3), max_size=4))
def test_cells_agree_with_the_csv_module(rows):
    rows = [["id", "x", *row] for row in rows]
    grid = CellSplitter(",").split_text(table(rows, lineterminator="\n"), 5, Notes(""))
    assert [cells for _, cells in grid if cells != [""]] == rows


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(
    "texts",
    [
        ['"An open quote here', "nothing in between", 'and a closing one"'],
        ['"Never closed at all', "nothing in between", "nor at the end"],
        ['"Yes" was the answer', 'a 5" nail in the foot', 'he said "no"'],
    ],
)
def test_stray_quotes_swallow_nothing(pairs, texts, delimiter):
    content = "".join(
        f"{text}{delimiter}label\n" if text == "text" else f"{text}{delimiter}1\n"
        for text in ["text", *texts]
    )
    assert pairs(content) == [(text, "1") for text in texts]


def test_undoubled_quotes_beside_a_delimiter_are_refused(read):
    with pytest.raises(InputError, match=r"line 2: .*double those in it"):
        read('text,label\n"She said "no" twice, then left",1\n')


def test_line_numbers_allow_for_cells_of_several_lines(read):
    with pytest.raises(InputError, match=r"data, line 4: it has 3 cells where the table has 2"):
        read('text,label\n"two\nlines",1\none, unquoted,0\n')


def test_bad_records_are_skipped_only_on_request_and_aloud(read):
    corpus = read("text,label\nfine here,1\none, unquoted,0\n", skip_bad_records=True)
    assert len(corpus.records) == 1
    assert "line 3: a bad record was left out" in corpus.notes.warnings[0]


def test_whatever_is_left_out_is_reported(read):
    warnings = "\n".join(read("Cases\ntext,label\nfine here,1\n,0\nno label,\n").notes.warnings)
    assert "line 1: what stands above the table" in warnings
    assert "line 4: a record without text" in warnings
    assert "line 5: a record has no label" in warnings


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world.", "Well, this is it.", "Yes, I agree with you."],
        ["He paid 1,200 dollars.", "She paid 3,400 dollars."],
        ["你好,我头疼了三天", "医生,请问怎么治疗", "谢谢,已经好了很多"],
        ["[1] The first note.", "[2] The second note."],
        ["{name} was here.", "Vitamin B", "Plan B is the one we chose"],
        ["Seen on May 1, 2023, at home.", "He left on June 3, 2021, by car."],
        ["One line only"],
    ],
)
def test_prose_is_not_taken_for_a_table(pairs, lines):
    assert pairs("\n".join(lines)) == [(line, None) for line in lines]


@pytest.mark.parametrize("header", [[], [("Text",)]])
def test_a_single_column(pairs, header):
    texts = [(text,) for text, _ in RECORDS]
    assert pairs(table(header + texts)) == pairs(workbook(a=header + texts)) == [(t, None) for (t,) in texts]


@pytest.mark.parametrize("labels", ["BM", ["question", "review"], "OA", ["体育", "财经"]])
def test_labels_that_resemble_tags_or_headings(pairs, labels):
    records = [(text, labels[int(label)]) for text, label in RECORDS]
    assert pairs(table(records)) == pairs(table(records, delimiter="\t")) == records


def test_fasttext_labels(pairs):
    assert pairs("__label__pos a fine film\n__label__neg dull\n") == [("a fine film", "pos"), ("dull", "neg")]


def test_excel_delimiter_hint(pairs):
    assert pairs("sep=;\n" + table([HEADER, *RECORDS], delimiter=";")) == RECORDS


def test_two_columns_of_text_need_a_choice(pairs):
    content = "premise,reading,label\nA man walks home.,He is outside now.,1\n"
    with pytest.raises(InputError, match=r"'premise', 'reading'.*Set `text`"):
        pairs(content)
    assert pairs(content, text="Reading") == pairs(content, text=2) == [("He is outside now.", "1")]
    with pytest.raises(InputError, match="Did you mean 'premise'"):
        pairs(content, text="premis")


def test_two_columns_of_labels_need_a_choice(read):
    content = table(
        [("body", "team", "site"), *((text, f"t{label}", f"s{label}") for text, label in RECORDS)]
    )
    assert "'team', 'site'" in read(content).notes.warnings[0]
    assert read(content).records[0].label is None
    assert read(content, label="site").records[0].label == "s1"


def test_header_option_overrides_the_guess(pairs):
    content = table([HEADER, *RECORDS])
    assert pairs(content, header=False, text=1, label=2) == [HEADER, *RECORDS]
    assert pairs("a,b\n" + content, header=2) == RECORDS


def test_spans_in_a_cell(mentions):
    spans = [{"start": 1, "end": 5, "label": "PER"}]
    assert mentions(table([("text", "spans"), (" Anna is here", spans)])) == [("Anna", "PER")]
    assert mentions(table([("tokens", "tags"), (["Anna", "is"], ["B-PER", "O"])])) == [("Anna", "PER")]
    assert mentions(table([("text", "labels"), ("Anna is here", "B-PER O O")])) == [("Anna", "PER")]


def test_damaged_spans_in_a_cell(read):
    with pytest.raises(InputError, match="line 2: its 'entities' is not valid JSON"):
        read(table([("text", "entities"), ("Anna is here", "[[0, 4, PER")]))


def test_sheets(pairs):
    cases = [HEADER, *RECORDS]
    assert pairs(workbook(notes=[("Read me",), ("Made in March by the team. " * 9,)], cases=cases)) == RECORDS
    with pytest.raises(InputError, match="Set `part`"):
        pairs(workbook(a=cases, b=cases[:3]))
    assert pairs(workbook(a=cases, b=cases[:3]), part="b") == RECORDS[:2]


def test_typed_cells_in_a_workbook(read):
    rows = [("text", "label", "seen"), ("Seen on 2024-03-01.", 1.0, datetime.datetime(2024, 3, 1))]
    (record,) = read(workbook(a=rows), sensitive={"columns": "seen"}).records
    assert record.label == "1"
    assert record.sensitive == ((8, 18, "seen"),)


def test_record_length_limit(read):
    with pytest.raises(InputError, match=r"line 2: .*over the limit of 1,000,000"):
        read("A short line.\n" + "word " * 300_000)
