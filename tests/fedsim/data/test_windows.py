"""Pairs and long records as token ids, against what the tokenizer gives on its own."""

import random
import re

import pytest

from fedsim.base.errors import InputError
from fedsim.data.encoding import as_given, encode
from fedsim.data.people import count_people, privacy_unit
from fedsim.data.records import PAIR_SEPARATOR, Entity, Record, with_ids
from fedsim.data.windows import as_windows, check_lengths
from fedsim.models.hub import load_tokenizer
from fedsim.models.text import as_text, text_ids

BERT, ROBERTA = "google/bert_uncased_L-2_H-128_A-2", "FacebookAI/roberta-base"
WORDS = ["she", "took", "hydroxychloroquine", "on", "2023-04-12.", "Zoë O'Neil", "and\n\nleft,", "Anna Berg"]
CHINESE = ["患者", "咳嗽三天，", "北京大学", "做ct检查。", "张伟"]
NAMES = re.compile("Zoë O'Neil|Anna Berg|北京大学|张伟")


def marked(*texts):
    text = PAIR_SEPARATOR.join(texts)
    return Record(text, "x", tuple(Entity(*match.span(), "N") for match in NAMES.finditer(text)))


def note(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def encoded(record, tokenizer, max_length):
    return encode([record], tokenizer, task="classification", labels=["x"], max_length=max_length)[0]


@pytest.mark.parametrize("model", [BERT, ROBERTA])
def test_a_pair_is_encoded_as_its_tokenizer_does(model):
    tokenizer, rng = load_tokenizer(model), random.Random(0)
    for seed in range(150):
        texts, length = [note(rng.randint(1, 6), seed + side) for side in (0, 1000)], rng.randint(6, 40)
        plain = tokenizer(*texts, truncation=True, max_length=length)
        spans = [
            (first, last + 1, "N")
            for side, text in enumerate(texts)
            for name in NAMES.finditer(text)
            if (last := plain.char_to_token(name.end() - 1, sequence_index=side))
            for first in [plain.char_to_token(name.start(), sequence_index=side)]
        ]
        found = encoded(marked(*texts), tokenizer, length)
        assert (found.ids, found.spans) == (plain.input_ids, spans)


@pytest.mark.parametrize("model", [BERT, ROBERTA])
def test_only_a_pair_has_a_divider(model):
    tokenizer = load_tokenizer(model)
    ids = tokenizer("she left", "he came").input_ids
    assert as_text([*ids, tokenizer.pad_token_id], tokenizer) == "she left ||| he came"
    assert text_ids("she left ||| he came", tokenizer) == ids[1:-1]
    literal, sep = f"she {tokenizer.sep_token} left", tokenizer.sep_token_id
    assert encoded(marked(literal), tokenizer, 32).ids.count(sep) == 1
    pair = encoded(marked(literal, literal), tokenizer, 32)
    assert pair.ids.count(sep) == ids.count(sep)
    assert all(sep not in each.labels for each in as_given([pair] * 50, tokenizer, "mlm", 0))


@pytest.mark.parametrize("length", [12, 17, 64])
@pytest.mark.parametrize("model", [BERT, ROBERTA, "google-bert/bert-base-chinese"])
def test_windows_hold_all_of_a_note_with_its_words_and_names_whole(model, length):
    tokenizer, is_chinese = load_tokenizer(model), "chinese" in model
    text = "".join(random.Random(0).choices(CHINESE, k=90)) if is_chinese else note(120)
    windows = as_windows(with_ids([marked(text)]), tokenizer, length)
    assert "".join(each.text for each in windows) == text
    assert max(len(tokenizer(each.text).input_ids) for each in windows) <= length
    assert [each.text[start:end] for each in windows for start, end, _ in each.entities] == NAMES.findall(
        text
    )
    assert is_chinese or [word for each in windows for word in each.text.split()] == text.split()
    assert {(each.label, each.person, each.window_of) for each in windows} == {("x", "1", "1")}
    assert len({each.id for each in windows}) == len(windows)


@pytest.mark.parametrize("text", ["acgt" * 20, "😀" * 30, "a" + " " * 300 + "b c d e f g h i j k"])
@pytest.mark.parametrize("model", [BERT, ROBERTA])
def test_a_word_or_span_longer_than_a_window_is_cut(model, text):
    tokenizer = load_tokenizer(model)
    windows = as_windows([Record(text, entities=(Entity(0, len(text), "N"),))], tokenizer, 8)
    assert "".join("".join(each.text.split()) for each in windows) == "".join(text.split())
    assert max(len(tokenizer(each.text).input_ids) for each in windows) <= 8
    assert all(each.entities == ((0, len(each.text), "N"),) for each in windows)


@pytest.mark.parametrize("side", [0, 1])
def test_the_short_text_of_a_pair_stands_in_every_window(side):
    tokenizer, texts = load_tokenizer(BERT), [note(60), note(60, 1)]
    both = as_windows([marked(*texts)], tokenizer, 24)
    assert "".join(each.parts[side] for each in both).startswith(texts[side])
    texts[1 - side] = "did Anna Berg leave?"
    windows = as_windows([marked(*texts)], tokenizer, 24)
    assert "".join(each.parts[side] for each in windows) == texts[side]
    assert {each.parts[1 - side] for each in windows} == {texts[1 - side]}
    assert all(each == marked(*each.parts) for each in windows)
    assert max(len(tokenizer(*each.parts).input_ids) for each in windows + both) <= 24


@pytest.mark.parametrize(("persons", "people", "unit"), [((), 2, "record"), ("abc", 3, "person")])
def test_windows_change_neither_the_people_nor_the_unit(persons, people, unit):
    notes = with_ids([marked(note(40)), marked("she left"), marked(note(40))], persons=persons)
    windows = as_windows(notes, load_tokenizer(BERT), 16)
    assert len(windows) > 10
    assert (count_people(windows), privacy_unit(windows)) == (people, unit)


def test_losing_much_of_long_notes_needs_a_choice():
    tokenizer, short, long = load_tokenizer(BERT), [marked(note(30))], [marked(note(300))]
    assert "may go up to 512" in check_lengths("a", short, tokenizer, 8, None, 512)[0]
    for length in (8, 512):
        with pytest.raises(InputError, match=r"long_text: truncate.*long_text: windows") as error:
            check_lengths("a", long, tokenizer, length, None, 512)
        assert ("max_length" in str(error.value)) == (length < 512)
    assert "are truncated" in check_lengths("a", long, tokenizer, 512, "truncate", 512)[0]
    assert check_lengths("a", as_windows(long, tokenizer, 512), tokenizer, 512, "windows", 512) == []


@pytest.mark.parametrize("length", [40, 64, 100])
def test_windows_end_with_a_sentence_whether_or_not_names_are_marked(length):
    tokenizer = load_tokenizer(BERT)
    text = " ".join(
        f"Dr. Anna Berg saw Zoë O'Neil {'very ' * (day % 5)}late on day {day} here." for day in range(40)
    )
    windows = as_windows([marked(text)], tokenizer, length)
    assert [each.text for each in windows] == [
        each.text for each in as_windows([Record(text)], tokenizer, length)
    ]
    assert all(each.text.endswith("here.") for each in windows)
