import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.data import tokenizing
from fedsim.data.encoding import IGNORED, coverage_warnings, encode
from fedsim.data.records import Entity, Record
from fedsim.data.tags import spans_from_tags, tag_set

LABELS = tag_set(["A", "B"])
WORDS = {
    "en": ["the", "Krisztián", "O'Neil", "hydroxychloroquine", "2023-04-12", "[SEP]", "😀", "e\u0301te"],
    "zh": ["张伟", "患", "，", "2018年", "北京大学", "做ct检查", "[CLS]", "𠀀"],
}


@st.composite
def annotated(draw):
    """A language, and a record as its stretches of text, each with an entity type or none."""
    language = draw(st.sampled_from(["en", "zh"]))
    space = " " if language == "en" else ""
    stretch = st.lists(st.sampled_from(WORDS[language]), min_size=1, max_size=3).map(space.join)
    stretches = draw(st.lists(st.tuples(stretch, st.sampled_from([None, "A", "B"])), min_size=1, max_size=6))
    text, entities = "", []
    for words, kind in stretches:
        if kind:
            entities.append(Entity(len(text), len(text) + len(words), kind))
        text += words + space
    return language, stretches, Record(text, entities=tuple(entities))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(annotated(), st.integers(3, 60))
def test_alignment_matches_tokenizing_each_stretch_alone(tokenizers_by_language, drawn, max_length):
    language, stretches, record = drawn
    tokenizer = tokenizers_by_language[language]
    ids, spans = [tokenizer.cls_token_id], []
    for words, kind in stretches:
        pieces = tokenizer.encode(words, add_special_tokens=False, split_special_tokens=True)
        spans += [(len(ids), len(ids) + len(pieces), kind)] if kind else []
        ids += pieces
    ids = [*ids[: max_length - 1], tokenizer.sep_token_id]

    (encoded,) = encode([record], tokenizer, task="ner", labels=LABELS, max_length=max_length)

    assert encoded.ids == ids
    assert ids.count(tokenizer.sep_token_id) == ids.count(tokenizer.cls_token_id) == 1
    assert encoded.spans == [span for span in spans if span[1] < len(ids)]
    tokens = tokenizer.convert_ids_to_tokens(ids)
    firsts = [index for index in range(1, len(ids) - 1) if not tokens[index].startswith("##")]
    assert [index for index, label in enumerate(encoded.labels) if label != IGNORED] == firsts
    tagged = spans_from_tags([LABELS[encoded.labels[index]] for index in firsts])
    assert [
        [index for index in firsts if start <= index < end] + [kind]
        for start, end, kind in spans
        if start < len(ids) - 1
    ] == [[*firsts[start:end], kind] for start, end, kind in tagged]


def test_training_takes_the_outermost_and_scoring_takes_all(tokenizers_by_language):
    record = Record("北京大学好", "x", (Entity(0, 2, "B"), Entity(0, 4, "A")), (Entity(4, 5, "S"),))
    tokenizer = tokenizers_by_language["zh"]
    (tagged,) = encode([record], tokenizer, task="ner", labels=LABELS, max_length=16)
    assert [LABELS[label] for label in tagged.labels[1:-1]] == ["B-A", "I-A", "I-A", "I-A", "O"]
    (classified,) = encode([record], tokenizer, task="classification", labels=["w", "x"], max_length=16)
    assert classified.labels == [1]
    assert tagged.spans == classified.spans == [(1, 3, "B"), (1, 5, "A"), (5, 6, "S")]


def test_an_entity_inside_a_word_tags_that_word(tokenizers_by_language):
    record = Record("see playing", entities=(Entity(8, 11, "A"),))
    (encoded,) = encode([record], tokenizers_by_language["en"], task="ner", labels=LABELS, max_length=8)
    assert [LABELS[label] for label in encoded.labels[1:-1]] == ["O", "B-A"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a b", None),
        ("a b c d e", "1 of 1 records are truncated"),
        ("a 😀", "1 of 2 tokens (50.0%) become [UNK]"),
    ],
)
def test_coverage_warnings(tokenizers_by_language, text, expected):
    warnings = coverage_warnings("legal", [Record(text)], tokenizers_by_language["en"], 6)
    assert [expected in warning for warning in warnings] == ([True] if expected else [])


def test_kept_pieces_are_those_of_this_tokenizer_and_stay_bounded(tokenizers_by_language, monkeypatch):
    monkeypatch.setattr(tokenizing, "_RECENT_CHARACTERS", 20)
    monkeypatch.setattr(tokenizing, "_BATCH_RECORDS", 2)
    texts = [*WORDS["en"], "the", "the", *WORDS["zh"]]
    for tokenizer in [*tokenizers_by_language.values()] * 2:
        found = tokenizing.tokenize(list(map(Record, texts)), tokenizer)
        plain = tokenizer(texts, split_special_tokens=True).input_ids
        assert [each.prefix + each.ids + each.suffix for each in found] == plain
        assert len(tokenizing._recent(tokenizer.backend_tokenizer, len(tokenizer.added_tokens_decoder))) < 10
