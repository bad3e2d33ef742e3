import json

import pytest

from fedsim.base.errors import InputError
from fedsim.data.export import write_records

TEXT = "Anna Berg lives in Oslo."
FOUND = [("Anna Berg", "PER"), ("Oslo", "LOC")]
SPANS = [(0, 9, "PER", "Anna Berg"), (19, 23, "LOC", "Oslo")]
TOKENS = ["Anna", "Berg", "lives", "in", "Oslo", "."]
TAGS = ["B-PER", "I-PER", "O", "O", "B-LOC", "O"]


def each(shape):
    return [shape(*span) for span in SPANS]


def objects(*keys, end_shift=0):
    return each(lambda s, e, t, q: {k: v for k, v in zip(keys, (s, e + end_shift, t, q), strict=False) if k})


LABEL_STUDIO = each(
    lambda s, e, t, q: {"type": "labels", "value": {"start": s, "end": e, "text": q, "labels": [t]}}
)
SHAPES = {
    "own": {"text": TEXT, "label": None, "entities": objects("start", "end", "type")},
    "doccano": {"id": 1, "data": TEXT, "label": each(lambda s, e, t, q: [s, e, t])},
    "doccano relations": {
        "text": TEXT,
        "entities": objects("start_offset", "end_offset", "label"),
        "relations": [{"from_id": 0, "to_id": 1, "type": "in"}],
    },
    "Label Studio": {
        "data": {"text": TEXT},
        "annotations": [{"id": 1, "result": LABEL_STUDIO, "prediction": {"result": LABEL_STUDIO}}],
        "predictions": [{"result": LABEL_STUDIO}],
    },
    "Label Studio, short": {"text": TEXT, "annotator": 1, "who": [item["value"] for item in LABEL_STUDIO]},
    "spaCy pair": [TEXT, {"entities": each(lambda s, e, t, q: [s, e, t])}],
    "spaCy Doc": {
        "text": TEXT,
        "ents": objects("start", "end", "label"),
        "tokens": objects("start", "end", "tag"),
    },
    "spaCy 2": {
        "paragraphs": [
            {"sentences": [{"tokens": [{"orth": w, "ner": t} for w, t in zip(TOKENS, TAGS, strict=True)]}]}
        ]
    },
    "Presidio": {
        "full_text": TEXT,
        "masked": "{{PER}} lives in {{LOC}}.",
        "spans": objects("start_position", "end_position", "entity_type", "entity_value"),
    },
    "pipeline": {"text": TEXT, "entities": objects("start", "end", "entity", "word")},
    "CMeEE": {"text": TEXT, "entities": objects("start_idx", "end_idx", "type", "entity", end_shift=-1)},
    "CCKS": {"originalText": TEXT, "entities": objects("start_pos", "end_pos", "label_type")},
    "CLUENER": {"text": TEXT, "label": {t: {q: [[s, e - 1]]} for s, e, t, q in SPANS}},
    "CAIL": {"context": TEXT, "entities": each(lambda s, e, t, q: {"label": t, "span": [f"{s};{e}"]})},
    "start only": {"text": TEXT, "found": objects("offset", None, "type", "mention")},
    "length": {
        "text": TEXT,
        "entities": each(lambda s, e, t, q: {"offset": s, "length": e - s, "category": t}),
    },
    "BigBio": {
        "text": TEXT,
        "entities": each(lambda s, e, t, q: {"type": t, "text": [q], "offsets": [[s, e]]}),
    },
    "Dataturks": {
        "content": TEXT,
        "annotation": each(
            lambda s, e, t, q: {"label": [t], "points": [{"start": s, "end": e - 1, "text": q}]}
        ),
    },
    "ranges by type": {"text": TEXT, "entities": {t: [[s, e]] for s, e, t, _ in SPANS}},
    "type first": {"text": TEXT, "labels": each(lambda s, e, t, q: [t, s, e, q])},
    "with an id": {"text": TEXT, "labels": each(lambda s, e, t, q: ["T0", t, s, e, q])},
    "numbers as text": {"text": TEXT, "entities": each(lambda s, e, t, q: [str(s), float(e), t])},
    "object of lists": {"text": TEXT, "spans": {"start": [0, 19], "end": [9, 23], "label": ["PER", "LOC"]}},
    "JSON in a string": {
        "source_text": TEXT,
        "privacy_mask": json.dumps(objects("start", "end", "label", "value")),
    },
    "values": {"text": TEXT, "found": objects(None, None, "type", "value")},
    "values with types": {"text": TEXT, "entities": each(lambda s, e, t, q: {"entity": q, "types": [t]})},
    "values by type": {"text": TEXT, "entities": {t: [q] for _, _, t, q in SPANS}},
    "value by type": {"text": TEXT, "entities": {t: q for _, _, t, q in SPANS}},
    "value pairs": {"text": TEXT, "entities": each(lambda s, e, t, q: [t, q])},
    "tokens": {"tokens": TOKENS, "pos_tags": [1] * 6, "chunk_tags": ["B-NP"] * 6, "ner_tags": TAGS},
    "tokens and text": {"text": TEXT, "words": TOKENS, "labels": TAGS},
    "tokens as text": {"text": TOKENS, "label": TAGS},
    "token offsets": {"tokens": TOKENS, "entities": [[0, 2, "PER"], [4, 5, "LOC"]]},
    "token indexes": {
        "sentence": TOKENS,
        "ner": [{"index": [0, 1], "type": "PER"}, {"index": [4], "type": "LOC"}],
    },
    "bare tags": {"tokens": TOKENS, "tags_PER": list("BIOOOO"), "tags_LOC": list("OOOOBO")},
}
CONTAINERS = {
    "one line": lambda record: json.dumps(record),
    "lines": lambda record: f"{json.dumps(record)}\n\n{json.dumps(record)}\n",
    "array": lambda record: json.dumps([record, record]),
    "indented array": lambda record: json.dumps([record, record], indent=2),
    "wrapped": lambda record: json.dumps({"description": "A set", "classes": ["PER"], "data": [record] * 2}),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(read, mentions, shape, container):
    content = CONTAINERS[container](SHAPES[shape])
    copies = 1 if container == "one line" else 2
    assert mentions(content) == FOUND * copies
    assert [record.label for record in read(content).records] == [None] * copies


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_survives_conversion(read, shape, tmp_path):
    records = read([SHAPES[shape]] * 2).records
    write_records(records, tmp_path / "converted")
    assert read((tmp_path / "converted").read_bytes()).records == records


@pytest.mark.parametrize(
    "document",
    [
        [{"sentence": "a fine film", "label": 1.0}, {"sentence": "dull", "label": "0"}],
        [{"text": "a fine film", "label": ["1"]}, {"text": "dull", "label": ["0"]}],
        [{"text": "a fine film", "cats": {"1": 1, "0": 0}}, {"text": "dull", "cats": {"1": 0, "0": 1}}],
        [["a fine film", 1], ["dull", 0]],
        [
            {
                "data": {"text": text},
                "annotations": [{"result": [{"type": "choices", "value": {"choices": [label]}}]}],
            }
            for text, label in [("a fine film", "1"), ("dull", "0")]
        ],
        {"text": ["a fine film", "dull"], "label": [1, 0]},
        {"text": {"0": "a fine film", "1": "dull"}, "label": {"0": 1, "1": 0}},
        {"columns": ["text", "label"], "index": [0, 1], "data": [["a fine film", 1], ["dull", 0]]},
        {"x1": {"text": "a fine film", "label": 1}, "x2": {"text": "dull", "label": 0}},
    ],
)
def test_class_labels(pairs, document):
    assert pairs(json.dumps(document)) == [("a fine film", "1"), ("dull", "0")]


def test_several_labels_become_one_class_aloud(read):
    corpus = read([{"text": "a note", "labels": ["I10", "N18"]}, {"text": "one more", "labels": ["I10"]}])
    assert [record.label for record in corpus.records] == ["I10+N18", "I10"]
    assert "line 1: a record has several labels" in corpus.notes.warnings[0]


@pytest.mark.parametrize("separator", ["|", ";", ", ", "#"])
def test_several_labels_in_one_string_are_pointed_out(read, separator):
    corpus = read([{"text": "a note", "label": label} for label in ("I10", f"I10{separator}N18")])
    assert "several labels" in corpus.notes.warnings[0]


def test_tokens_paired_with_their_tags(mentions):
    assert mentions([list(zip(TOKENS, TAGS, strict=True))] * 2) == FOUND * 2


def test_tags_by_character(mentions):
    assert mentions([{"text": "张伟 来了", "labels": ["B-PER", "I-PER", "O", "O", "O"]}]) == [("张伟", "PER")]


def test_numbered_tags_need_their_names(mentions):
    records = [{"tokens": TOKENS, "ner_tags": [1, 2, 0, 0, 3, 0]}]
    with pytest.raises(InputError, match="tag_names"):
        mentions(records)
    assert mentions(records, tag_names=["O", "B-PER", "I-PER", "B-LOC"]) == FOUND


def test_a_mapping_reads_unknown_names(mentions):
    records = [{"doc": {"raw": TEXT}, "marks": objects("a", "z", "what", end_shift=-1)}]
    span = {"start": "a", "end": "z", "type": "what", "inclusive": True}
    assert mentions(records, text="doc.raw", entities="marks", span=span) == FOUND


@pytest.mark.parametrize("field", ["entities", "spans"])
def test_spans_under_unknown_names_are_not_passed_over(read, field):
    with pytest.raises(InputError, match=r"line 1: .*`span"):
        read([{"text": TEXT, field: objects("a", "z", "what")}])


def test_columns_of_values_as_entities(mentions):
    assert mentions([{"text": TEXT, "PER": "Anna Berg", "LOC": ["Oslo"]}], entities=["PER", "LOC"]) == FOUND


def test_inclusive_ends_without_quotes(read, mentions):
    records = [{"text": TEXT, "entities": objects("start", "end", "type", end_shift=-1)}] * 2
    assert mentions(records) == FOUND * 2
    assert "span.inclusive" in read(records).notes.warnings[0]
    assert mentions(records, span={"inclusive": False})[0] == ("Anna Ber", "PER")


def test_offsets_are_checked_against_the_quote(read):
    entities = [{"start": 3, "end": 7, "type": "PER", "text": quote} for quote in ("Anna", "Zed")]
    corpus = read([{"text": TEXT}, {"text": "a Anna", "entities": entities}])
    assert corpus.records[1].entities == ((2, 6, "PER"),)
    moved, missing = corpus.notes.warnings
    assert "line 2: offsets miss" in moved
    assert "line 2: a quoted mention is not in the text" in missing


def test_values_take_whole_words_and_their_repeats_are_sensitive(read):
    (record,) = read([{"text": "Annabel met Anna, and Anna left.", "entities": {"PER": ["Anna"]}}]).records
    assert record.entities == ((12, 16, "PER"),)
    assert record.sensitive == ((22, 26, "PER"),)


def test_nested_spans_are_all_kept(mentions):
    records = [{"text": "Oslo University", "label": [[0, 15, "ORG"], [0, 4, "LOC"]]}]
    assert mentions(records) == [("Oslo", "LOC"), ("Oslo University", "ORG")]


def test_blocks(mentions):
    tags = "\n".join(map(json.dumps, objects(None, None, "kind", "value")))
    assert (
        mentions(f"===NOTE===\n{TEXT}\n===TAGS===\n{tags}\n\n===NOTE===\nNobody here.\n===TAGS===\n") == FOUND
    )


@pytest.mark.parametrize("place", [1, 2, 3])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut short', "not valid JSON"),
        ('{"body": "x"}', "no field 'text'"),
        ('{"text": 5}', "not a string"),
        ("17", "where a record should"),
        ('{"text": "abc", "entities": [[0, 9, "X"]]}', "does not lie within"),
        ('{"text": "abc", "entities": [[-1, 2, "X"]]}', "does not lie within"),
        ('{"text": "abc", "entities": [[1, 1, "X"]]}', "span.inclusive"),
        ('{"text": "abc", "entities": [[0, null, "X"]]}', "whole number"),
        ('{"text": "abc", "entities": [{"start": 0.5, "end": 2}]}', "whole number"),
        ('{"text": "abc", "x": ' + "[" * 100 + "]" * 100 + "}", "nests deeper"),
        ('{"text": "abc", "x": ' + "[" * 100_000, "nests deeper"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_record_is_named(read, line, message, place):
    lines = [json.dumps(SHAPES["own"])] * 2
    lines.insert(place - 1, line)
    with pytest.raises(InputError, match=f"data, line {place}: .*{message}"):
        read("\n".join(lines))


def test_a_bad_record_in_an_array_is_named(read):
    records = [{"tokens": TOKENS, "tags": TAGS}, {"tokens": TOKENS, "tags": TAGS[1:]}]
    with pytest.raises(InputError, match="record 2: it has 6 tokens and 5 tags"):
        read(json.dumps(records))
    with pytest.raises(InputError, match="line 20: it has 6 tokens and 5 tags"):
        read(json.dumps(records, indent=1))
    with pytest.raises(InputError, match="never closes"):
        read(json.dumps(records[:1], indent=1)[:-1])


def test_half_a_surrogate_pair_is_replaced_aloud(read):
    corpus = read('{"text": "cut \\ud83d"}')
    assert corpus.records[0].text == "cut \ufffd"
    assert "surrogate" in corpus.notes.warnings[0]
