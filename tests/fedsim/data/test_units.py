import csv
import io
import json

import pytest

from fedsim.base.errors import InputError
from fedsim.data.export import write_records

TEXT = "🎉🎉 Mira Holt moved to Bergen today"
FOUND = [("Mira Holt", "PER"), ("Bergen", "LOC")]
LENGTHS = {
    "characters": len,
    "utf-16": lambda text: len(text.encode("utf-16-le")) // 2,
    "utf-8": lambda text: len(text.encode()),
}


def spans_of(text, found, unit):
    length = LENGTHS[unit]
    starts = [length(text[: text.index(quote)]) for quote, _ in found]
    return [(at, at + length(quote), kind, quote) for at, (quote, kind) in zip(starts, found, strict=True)]


def doccano(text, spans):
    return [{"text": text, "label": [span[:3] for span in spans]}]


def objects(spans, *keys):
    return [dict(zip(keys, span, strict=False)) for span in spans]


def table(text, spans):
    out = io.StringIO()
    csv.writer(out).writerows(
        [("text", "spans"), (text, json.dumps(objects(spans, "start", "end", "label")))]
    )
    return out.getvalue()


def label_studio(text, spans):
    result = [{"value": value} for value in objects(spans, "start", "end", "labels", "text")]
    return [{"data": {"text": text}, "annotations": [{"result": result}]}]


FORMATS = {
    "doccano": doccano,
    "table": table,
    "Label Studio": label_studio,
    "Prodigy": lambda text, spans: [
        {"text": text, "spans": objects(spans, "start", "end", "label"), "answer": "accept"}
    ],
    "spaCy": lambda text, spans: [[text, {"entities": [span[:3] for span in spans]}]],
    "length": lambda text, spans: [
        {"text": text, "entities": [{"offset": s, "length": e - s, "category": t} for s, e, t, _ in spans]}
    ],
    "start and quote": lambda text, spans: [
        {"text": text, "entities": [{"offset": s, "type": t, "mention": q} for s, _, t, q in spans]}
    ],
}


@pytest.mark.parametrize("text", [TEXT, "Zoë’s friend Mira Holt 👩‍⚕️ moved to Bergen."])
@pytest.mark.parametrize("unit", LENGTHS)
@pytest.mark.parametrize("name", FORMATS)
def test_the_unit_is_found_in_every_format(read, mentions, name, unit, text):
    content = FORMATS[name](text, spans_of(text, FOUND, unit))
    assert mentions(content) == FOUND
    assert ["span.unit" in warning for warning in read(content).notes.warnings] == [True] * (
        unit != "characters"
    )
    assert mentions(content, span={"unit": unit}) == FOUND
    assert read(content, span={"unit": unit}).notes.warnings == []


def test_one_record_settles_the_unit_for_the_others(mentions):
    records = doccano(TEXT, spans_of(TEXT, FOUND, "utf-16")) + doccano("🎉张伟来了", [(2, 4, "PER")])
    assert mentions(records) == [*FOUND, ("张伟", "PER")]


def test_a_quote_tells_which_of_two_occurrences_is_meant(read):
    text = "🎉" * 6 + "张伟和张伟"
    assert read(label_studio(text, [(12, 14, "PER", "张伟")])).records[0].entities == ((6, 8, "PER"),)


def test_chinese_counts_characters_unless_only_bytes_fit(mentions):
    assert mentions(doccano("张小伟去了北京", [(0, 3, "PER")])) == [("张小伟", "PER")]
    assert mentions(doccano("张小伟去了北京", [(0, 9, "PER"), (15, 21, "LOC")])) == [
        ("张小伟", "PER"),
        ("北京", "LOC"),
    ]


def test_many_offsets_that_bytes_fit_as_well_are_refused(read):
    with pytest.raises(InputError, match=r"unit: characters.*unit: utf-8"):
        read(doccano("张伟去了北京。" * 20, [(at, at + 6, "PER") for at in range(0, 100, 21)]))


def test_an_ambiguous_unit_is_refused_until_named(read, mentions, tmp_path):
    records = doccano("🎉张伟来了", [(2, 4, "PER")])
    with pytest.raises(InputError, match=r"line 1: .*`span.unit: utf-16`.*'张伟'"):
        read(records)
    assert mentions(records, span={"unit": "utf-16"}) == [("张伟", "PER")]
    write_records(read(records, span={"unit": "characters"}).records, tmp_path / "converted")
    assert mentions((tmp_path / "converted").read_bytes()) == [("伟来", "PER")]


def test_a_file_of_two_units_is_refused(read):
    records = [doccano(TEXT, spans_of(TEXT, FOUND, unit))[0] for unit in ("characters", "utf-16")]
    with pytest.raises(InputError, match=r"unit: characters.*unit: utf-16"):
        read(records)


def test_a_named_unit_goes_with_inclusive_ends(mentions):
    records = doccano("Zoë left", [(0, 3, "PER")])
    assert mentions(records, span={"unit": "utf-8", "inclusive": True}) == [("Zoë", "PER")]


def test_an_offset_inside_a_character_is_a_bad_record(read):
    with pytest.raises(InputError, match="line 1: counted in utf-16, the offset 1 lies inside a character"):
        read(doccano(TEXT, [(1, 4, "X")]), span={"unit": "utf-16"})


def test_offsets_that_count_tokens_are_left_alone(mentions):
    records = [{"tokens": ["🎉", "Zoë", "left"], "entities": [[1, 2, "PER"]]}]
    assert mentions(records) == mentions(records, span={"unit": "utf-16"}) == [("Zoë", "PER")]


@pytest.mark.parametrize(
    "records",
    [doccano(TEXT, [(4, 10, "PER")]), doccano("So Mira Holt left", [(4, 13, "PER")]) * 3],
    ids=["no unit fits", "counted from 1"],
)
def test_spans_that_cut_through_words_are_refused_until_confirmed(read, records):
    with pytest.raises(InputError, match=r"line 1: .*cut through words"):
        read(records)
    assert read(records, span={"unit": "characters"}).records[0].entities[0].start == 4


def test_one_such_span_among_sound_ones_is_kept_with_a_warning(read):
    corpus = read(doccano("Mira Holt is antiFrench", [(0, 4, "A"), (5, 9, "B"), (17, 23, "C")]))
    assert len(corpus.records[0].entities) == 3
    assert "line 1: a span cuts through a word ('French')" in corpus.notes.warnings[0]


LETTER = "Dear team,\nAcme Ltd called.\nHQ was in Tromso now."
IN_LETTER = [("Acme Ltd", "ORG"), ("Tromso", "LOC")]


@pytest.mark.parametrize("counted", ["\n", "\r\n"])
@pytest.mark.parametrize("stored", ["\n", "\r\n"])
@pytest.mark.parametrize(("opening", "unit"), [("", "characters"), ("🎉 ", "utf-16"), ("Zoë’s ", "utf-8")])
@pytest.mark.parametrize("name", FORMATS)
def test_a_line_break_counts_as_the_spans_show(mentions, name, opening, unit, stored, counted):
    spans = spans_of(opening + LETTER.replace("\n", counted), IN_LETTER, unit)
    assert mentions(FORMATS[name](opening + LETTER.replace("\n", stored), spans)) == IN_LETTER


def test_one_letter_among_many_single_lines_is_read_right(mentions):
    letter = doccano(LETTER.replace("\n", "\r\n"), [(11, 19, "ORG"), (38, 44, "LOC")])
    assert mentions(doccano("Mira left", [(0, 4, "PER")]) * 2000 + letter)[-2:] == IN_LETTER


@pytest.mark.parametrize("layout", [doccano, table])
def test_chinese_after_crlf_is_refused_until_the_count_is_named(read, mentions, layout, tmp_path):
    content = layout("您好\r\n张伟来过了", [(4, 6, "PER")])
    with pytest.raises(InputError, match=r"`span.line_break: [12]`, or `span.line_break: [12]`"):
        read(content)
    content = layout("您好\r\n张伟来过了", [(3, 5, "PER")])
    assert mentions(content, span={"line_break": 1}) == [("张伟", "PER")]
    write_records(read(content, span={"line_break": 1}).records, tmp_path / "converted")
    assert mentions((tmp_path / "converted").read_bytes()) == [("张伟", "PER")]


def test_chinese_after_lf_needs_no_key(mentions):
    assert mentions(doccano("您好\n张伟来过了", [(3, 5, "PER")])) == [("张伟", "PER")]


def test_one_span_that_stops_short_is_refused_until_its_end_is_explained(read, mentions):
    records = doccano("Two Americans left", [(4, 12, "NAT")])
    with pytest.raises(InputError, match=r"`span.inclusive`"):
        read(records)
    assert mentions(records, span={"inclusive": True}) == [("Americans", "NAT")]
    assert mentions(records, span={"inclusive": False}) == [("American", "NAT")]
