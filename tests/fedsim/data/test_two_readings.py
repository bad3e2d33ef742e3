"""A file that could mean two things is refused, and the key that the message names settles it."""

import base64
import io
import json

import datasets
import pytest

from fedsim.base.errors import InputError
from fedsim.data.clients import load_clients
from fedsim.data.source import DataSource
from tests.fedsim.data.test_tables import table, workbook

NOTE = "Mira Holt was seen on Monday for her asthma, and goes home today with a new inhaler."
ENCODED = base64.b64encode(NOTE.encode()).decode()


@pytest.mark.parametrize(
    "content",
    [
        "| text | label |\n|---|---|\n| A fine film | pos |\n| A dull film | neg |\n",
        "text | label\n:--- | ---:\nA fine film | pos\nA dull film | neg\n",
        "# Reviews\n\n| what | how |\n|-|:-:|\n| A fine film | pos |\n| A dull film | neg |\n",
        "| text |\n| --- |\n| A fine film |\n| A dull film |\n",
        "```\n| text | label |\n|---|---|\n| A fine film | pos |\n```\n",
        " text | label\n------+------\n A fine film | pos\n A dull film | neg\n(2 rows)\n",
        "+------+-----+\n| text | label |\n+======+=====+\n| A fine film | pos |\n+------+-----+\n",
        "text         label\n-----------  -----\nA fine film  pos\nA dull film  neg\n",
        "text,label\n----,-----\nA fine film,pos\nA dull film,neg\n",
        "┌──────┬─────┐\n│ text │ label │\n├──────┼─────┤\n│ A fine film │ pos │\n",
    ],
)
def test_a_drawn_table_is_refused(read, content):
    with pytest.raises(InputError, match=r"dashes.*CSV"):
        read(content, skip_bad_records=True)


def test_a_drawn_table_inside_a_cell_is_text(pairs):
    text = "Results:\n| a | b |\n|---|---|\n| 1 | 2 |"
    assert pairs(table([("text", "label"), (text, "lab")])) == [(text, "lab")]


@pytest.mark.parametrize(
    "rows",
    [
        [("label",), ("pos",), ("neg",)],
        [("Category",), ("Sign or Symptom",), ("Therapy or Surgery",)],
        [("标签",), ("体育",), ("财经",)],
        [("team",), *[("billing",), ("legal",)] * 2],
        [("outcome",), (1,), (0,)],
        [(1,), (0,), (1,)],
        [("id", "label"), (1, "pos"), (2, "neg")],
        [("id", "team"), *enumerate(["billing", "legal"] * 3)],
    ],
)
@pytest.mark.parametrize("save", [table, lambda rows: workbook(a=rows)])
def test_labels_without_text_are_refused(read, save, rows):
    with pytest.raises(InputError, match=r"`text`|`format: lines`"):
        read(save(rows))


def test_single_words_are_text_when_a_key_says_so(pairs):
    assert pairs("yes\nyes\nyes\n", format="lines") == pairs("text\nyes\nyes\nyes\n") == [("yes", None)] * 3


@pytest.mark.parametrize("second", ["He is outside.", "what he does next", "他在外面。"])
@pytest.mark.parametrize(
    "names",
    [
        ("text", "reply"),
        ("body", "subject"),
        ("left", "right"),
    ],
)
def test_a_second_text_needs_a_choice(pairs, names, second):
    rows = [(NOTE, second, "1"), (f"{NOTE} Really.", f"So {second}", "0")]
    header = (*names, "label")
    for content in (table([header, *rows]), [dict(zip(header, row, strict=True)) for row in rows]):
        with pytest.raises(InputError, match=rf"'{names[0]}', '{names[1]}'. Set `text`"):
            pairs(content)
        assert pairs(content, text=names[1]) == [row[1:] for row in rows]


def test_a_column_called_text_is_the_text_and_others_are_pointed_out(read):
    corpus = read(table([("text", "remark", "label"), (NOTE, "Checked by the ward.", "1")]))
    assert corpus.records[0].text == NOTE
    assert "not the text in 'remark'" in corpus.notes.warnings[0]


def test_names_dates_and_values_that_the_text_repeats_are_no_second_text(read):
    row = ("Tom Berg", "2024-03-01 10:00 AM", "a new inhaler", NOTE, "1")
    corpus = read(table([("doctor", "seen", "plan", "story", "label"), row]))
    assert (corpus.records[0].text, corpus.notes.warnings) == (NOTE, [])


def document(attachment, **more):
    return {**more, "type": {"text": "Progress note"}, "content": [{"attachment": attachment}]}


FHIR = document({"data": ENCODED}, resourceType="DocumentReference")


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize(
    "record",
    [
        {"resourceType": "Observation", "code": {"text": "Progress note"}, "note": [{"text": NOTE}]},
        document({"data": ENCODED}),
        {"text": "Progress note", "file": ENCODED},
        {"kind": {"text": "Progress note"}, "note": NOTE},
        {"text": "Progress note", "turns": [{"answer": NOTE}]},
        {"text": ENCODED},
    ],
)
def test_a_caption_is_not_audited_in_place_of_the_note(read, record, copies):
    with pytest.raises(InputError, match=r"`text`|base64"):
        read([record] * copies)


def test_text_names_a_note_in_fhir_unless_it_is_encoded(pairs):
    record = {**FHIR, "note": [{"text": NOTE}]}
    assert pairs([record] * 2, text="note.0.text", label=False) == [(NOTE, None)] * 2
    with pytest.raises(InputError, match="base64"):
        pairs([record] * 2, text="content.0.attachment.data")


def labels_read(path, task="classification", **options):
    sources = {"a": DataSource(path=str(path))}
    data = load_clients(sources, task=task, language="en", split=(1, 0, 0), seed=0, **options)
    return [record.label for record in data.clients[0].splits.train]


def labelled(labels):
    return [{"text": f"Note number {number}", "label": label} for number, label in enumerate(labels)]


@pytest.mark.parametrize("head", [None, ["0", "1"]])
@pytest.mark.parametrize("mark", [-1, -1.0, "-1", -100])
def test_minus_one_is_a_class_or_no_label_as_label_map_says(write, mark, head):
    rows, name = labelled([0, mark, 1]), str(int(mark))
    for content in (rows, table([("text", "label"), *(row.values() for row in rows)])):
        path = write(content)
        with pytest.raises(InputError, match=rf"class.*unlabelled.*{{{name}: {name}}}.*{{{name}: null}}"):
            labels_read(path, labels=head)
        assert labels_read(path, labels=head, label_map={name: None}) == ["0", "1"]
        assert labels_read(path, label_map={name: name}) == ["0", name, "1"]
        assert labels_read(path, labels=[name, "0", "1"]) == ["0", name, "1"]


@pytest.mark.parametrize(
    ("labels", "task"),
    [([-1, -1], "classification"), (["pos", -1], "classification"), ([[0], [1, -1]], "multilabel")],
)
def test_minus_one_among_other_labels(write, labels, task):
    with pytest.raises(InputError, match="label_map"):
        labels_read(write(labelled(labels)), task)


@pytest.mark.parametrize("labels", [[-1, 1], [-2, -1, 0, 1, 2]])
def test_minus_one_on_a_scale_is_a_class(write, labels):
    assert labels_read(write(labelled(labels))) == list(map(str, labels))


def test_the_same_key_leaves_out_the_unlabelled_records_of_parquet(write):
    data = datasets.Dataset.from_list(labelled([0, -1, 1]))
    file = io.BytesIO()
    data.cast_column("label", datasets.ClassLabel(names=["bad", "good"])).to_parquet(file)
    assert labels_read(write(file.getvalue()), label_map={"-1": None}) == ["bad", "good"]


def test_inspect_names_both_readings_of_minus_one(read):
    assert "{-1: null}" in read(json.dumps(labelled([0, 1, -1]))).notes.remarks[0]


def test_a_space_after_every_comma_needs_a_key(pairs):
    records = [(f"The film number {number} was shown", "ab"[number % 2]) for number in range(12)]
    lines = [", ".join(record) for record in records]
    with pytest.raises(InputError, match="`delimiter`, or `format: lines`"):
        pairs("\n".join(lines))
    assert pairs("\n".join(lines), delimiter=",") == records
    assert pairs("\n".join(lines), format="lines") == [(line, None) for line in lines]


def test_a_short_first_row_needs_a_key(pairs):
    records = [
        ("Superb", "pos"),
        ("A dull film from start to end", "neg"),
        ("It was not bad at all", "mixed"),
    ]
    with pytest.raises(InputError, match="Set `header`"):
        pairs(table(records))
    assert pairs(table(records), header=False) == records
    assert pairs(table(records), header=True) == records[1:]


def test_a_sheet_without_a_header_may_hold_the_data(pairs):
    content = workbook(key=[("label", "note"), ("1", "urgent")], cases=[(NOTE, 1), (NOTE, 0)] * 3)
    with pytest.raises(InputError, match="Set `part`"):
        pairs(content)
    assert pairs(content, part="cases") == [(NOTE, "1"), (NOTE, "0")] * 3


def test_two_columns_named_for_labels_need_a_choice(pairs):
    content = table([("text", "label", "gold_label"), (NOTE, "a", "b")])
    assert pairs(content) == [(NOTE, None)]
    assert pairs(content, label="gold_label") == [(NOTE, "b")]


def test_a_type_that_the_text_holds_too_is_told_from_the_quote_by_offsets_only(mentions):
    text = "My name is Anna"
    assert mentions([{"text": text, "entities": [[11, 15, "Anna", "name"]]}]) == [("Anna", "name")]
    with pytest.raises(InputError, match="`type` and `text`"):
        mentions([{"text": text, "entities": [["name", "Anna"]]}])


def test_two_values_under_one_key_are_refused(read):
    with pytest.raises(InputError, match="line 1: an object has two values under one key"):
        read('{"text": "Anna left", "text": "Tom came"}')
