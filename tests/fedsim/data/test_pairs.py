"""Pairs of texts from files."""

import io
import json

import datasets
import pytest
from pydantic import ValidationError

from fedsim.base.errors import InputError
from fedsim.data.corpus import read_corpus
from fedsim.data.encoding import IGNORED, encode
from fedsim.data.export import write_records
from fedsim.data.people import count_people
from fedsim.data.source import DataSource
from tests.fedsim.data.test_tables import table, workbook

ROWS = [
    ("Mira Holt was seen on Monday, for her asthma.", "She has asthma.", "yes"),
    ("Mira Holt was seen on Monday, for her asthma.", "Mira is well.", "no"),
    ("Tom Berg broke his arm in Bergen last week.", "He is well.", "no"),
]


def found(corpus):
    return [(*record.parts, record.label) for record in corpus.records]


def as_objects(header, rows=ROWS):
    return [dict(zip(header, row, strict=True)) for row in rows]


def parquet(header):
    file = io.BytesIO()
    datasets.Dataset.from_list(as_objects(header)).to_parquet(file)
    return file.getvalue()


@pytest.mark.parametrize(
    "save",
    [
        as_objects,
        parquet,
        lambda header: table([header, *ROWS]),
        lambda header: table([row[::-1] for row in (header, *ROWS)], delimiter="\t"),
        lambda header: table([header, *([f" {cell} " for cell in row] for row in ROWS)]),
        lambda header: workbook(a=[header, *ROWS]),
        lambda header: json.dumps(dict(zip(header, zip(*ROWS, strict=True), strict=True))),
        lambda header: json.dumps({"train": as_objects(header)}),
    ],
)
def test_the_usual_names_and_named_columns_make_pairs(read, save):
    for names in ("Premise hypothesis", "sentence1 sentence2", "text text_pair", "question answer"):
        corpus = read(save((*names.split(), "label")))
        assert (found(corpus), corpus.notes.warnings) == (ROWS, [])
        assert corpus.fields["text"] == names.split()
    content = save(("left", "right", "label"))
    assert found(read(content, text=["left", "right"])) == ROWS
    assert found(read(content, text=["right", "left"])) == [(b, a, label) for a, b, label in ROWS]
    assert found(read(save(("premise", "hypothesis", "label")), text=["premise"])) == [
        row[::2] for row in ROWS
    ]


def test_a_table_without_a_header_takes_positions(read):
    assert found(read(table(ROWS), text=[1, 2], label=3, header=False)) == ROWS


def test_a_short_query_that_recurs_is_text_and_a_short_answer_is_a_label(read):
    rows = [("asthma", f"Note {number} on a cough.", "ab"[number % 2]) for number in range(6)]
    assert found(read(table([("query", "passage", "label"), *rows]))) == rows
    assert found(read(table([("question", "passage", "answer"), *rows]))) == rows
    assert found(read(table([("question", "answer"), *(row[1:] for row in rows)]))) == [
        row[1:] for row in rows
    ]


def test_a_third_text_is_pointed_out_or_refused(read):
    rows = [(*row, "Checked by the ward.") for row in ROWS]
    assert (
        "not the text in 'remark'"
        in read(as_objects(("premise", "hypothesis", "label", "remark"), rows)).notes.warnings[0]
    )
    for third in ("context", "text"):
        with pytest.raises(InputError, match="list of two"):
            read(as_objects(("premise", "hypothesis", "label", third), rows))


@pytest.mark.parametrize("text", [[], ["a", "a"], ["a", "b", "c"]])
def test_a_pair_has_two_columns(text):
    with pytest.raises(ValidationError, match="two of a pair"):
        DataSource(path="a", text=text)


def test_half_a_pair(read):
    rows = as_objects(("premise", "hypothesis", "label"))
    corpus = read([*rows, {**rows[0], "hypothesis": " "}])
    assert found(corpus) == ROWS
    assert "line 4: a record without text" in corpus.notes.warnings[0]
    with pytest.raises(InputError, match="line 4: it has no field 'hypothesis'"):
        read([*rows, {"premise": "Anna left.", "label": "no"}])


def test_a_stray_separator_makes_no_pair(read):
    assert read([{"text": "Anna\x1fleft"}]).records[0].parts == ("Anna left",)
    assert read([{"tokens": ["An\x1fna"], "tags": ["B-PER"]}]).records[0].parts == ("An na",)
    assert read([{"text": "a\x1fb", "text_pair": "c\x1fd"}]).records[0].parts == ("a b", "c d")


def test_pairs_about_one_text_are_one_person(read):
    assert count_people(read(table([("premise", "hypothesis", "label"), *ROWS])).records) == 2


def test_spans_lie_in_either_text_and_survive_conversion(read, tmp_path, tokenizers_by_language):
    spans = [
        {"start": 4, "end": 8, "type": "PER", "text": "Mira"},
        {"start": 0, "end": 3, "type": "PER", "text": "Tom"},
    ]
    row = {"question": "Did Mira call?", "context": "Tom rang 555-0134.", "entities": spans}
    (record,) = read([row], sensitive={"patterns": "phone"}).records
    assert (record.entities, record.sensitive) == (((4, 8, "PER"), (15, 18, "PER")), ((24, 32, "PHONE"),))
    write_records([record], tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text())["text_pair"] == row["context"]
    again = read_corpus(DataSource(path=str(tmp_path / "out")))
    assert (again.records, again.notes.warnings) == ([record], [])
    (encoded,) = encode(
        [record], tokenizers_by_language["en"], task="ner", labels=["O", "B-PER"], max_length=32
    )
    assert encoded.labels[:8] == [IGNORED, 0, 1, 0, 0, IGNORED, 1, 0]
    with pytest.raises(InputError, match="either text"):
        read([{**row, "entities": [[0, 3, "PER"]]}])
