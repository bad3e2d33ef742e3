"""Instructions and chats: from a file to the tokens that carry a loss."""

import csv
import json

import pytest

from defenses.scrub import Scrub
from fedsim import InputError
from fedsim.data.chats import joined
from fedsim.data.clients import load_clients
from fedsim.data.corpus import read_corpus
from fedsim.data.encoding import IGNORED, encode
from fedsim.data.export import write_records
from fedsim.data.records import Entity, Record
from fedsim.data.source import DataSource
from fedsim.data.windows import as_windows, check_lengths
from fedsim.defense.rewriting import prepare_rewriting, rewrite_record
from tests.decoders import TEMPLATE, plan_of, write_lines

TURNS = [
    ("system", "a"),
    ("user", "who has\nasthma"),
    ("assistant", "anna berg"),
    ("user", "user"),
    ("assistant", "né 丁"),
]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
TEXT, SPANS = joined(TURNS)
CHAT = Record(TEXT, sensitive=(Entity(SPANS[2].start + 5, SPANS[2].end, "name"),), turns=SPANS)
PAIR = Record("who has asthma\x1fanna berg", sensitive=(Entity(20, 24, "name"),))


def read(path, rows=None, **options):
    return read_corpus(
        DataSource(path=write_lines(path, rows) if rows else str(path), **options), with_answers=True
    )


def as_ids(record, max_length=200, **settings):
    tokenizer = plan_of("llama", **settings).tokenizer()
    return encode([record], tokenizer, task="causal_lm", labels=(), max_length=max_length)[0], tokenizer


def learnt(encoded, tokenizer):
    return tokenizer.decode([each for each in encoded.labels if each != IGNORED])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": MESSAGES, "id": 7},
        {"messages": json.dumps(MESSAGES)},
        {"prompt": "who has\nasthma", "messages": MESSAGES, "source": "a"},
        {"completion": MESSAGES[4:], "prompt": MESSAGES[:4]},
        {"messages": [{"role": role.title(), "content": text} for role, text in [*TURNS, ("user", "")]]},
        {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]},
        {
            "conversations": [
                {"from": {"user": "human", "assistant": "gpt"}.get(r, r), "value": t} for r, t in TURNS
            ]
        },
    ],
)
def test_every_layout_gives_the_same_chat(tmp_path, row):
    for count in (1, 2):
        assert (
            read(tmp_path / "a.jsonl", [row] * count, label=False).records
            == [Record(TEXT, turns=SPANS)] * count
        )
    (tmp_path / "a.json").write_text(json.dumps({"train": [row] * 2}))
    assert read(tmp_path / "a.json", label=False).records == [Record(TEXT, turns=SPANS)] * 2


def test_a_chat_survives_a_table_and_an_export(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([["messages", "id"], [json.dumps(MESSAGES), 1], [str(MESSAGES), 2]])
    assert read(tmp_path / "a.csv").records == [Record(TEXT, turns=SPANS)] * 2
    write_records([CHAT], tmp_path / "b.jsonl")
    assert read(tmp_path / "b.jsonl").records == [CHAT] == [Record.from_json(CHAT.to_json())]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": MESSAGES, "rejected": MESSAGES[:3]}, "could be in any of the columns"),
        ({"messages": [*MESSAGES, {"content": "x"}]}, "lacks a role"),
        ({"messages": [*MESSAGES, {"role": "user", "content": [{"type": "image"}]}]}, "other than text"),
        ({"messages": [*MESSAGES, {"role": "assistant", "content": None, "tool_calls": [{}]}]}, "tool_calls"),
    ],
)
def test_a_chat_that_would_be_read_in_part_is_refused(tmp_path, row, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.jsonl", [row])


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ({"instruction": "Say it.", "response": "yes"}, ("Say it.", "yes")),
        ({"completion": "yes", "prompt": "Say it."}, ("Say it.", "yes")),
        (
            {"instruction": "Say it.", "input": "Anna is ill.", "output": "yes"},
            ("Say it.\n\nAnna is ill.", "yes"),
        ),
        ({"instruction": "Say it.", "context": "", "response": "yes"}, ("Say it.", "yes")),
    ],
)
def test_an_instruction_comes_with_its_input_and_its_response(tmp_path, row, parts):
    assert [each.parts for each in read(tmp_path / "a.jsonl", [row] * 3).records] == [parts] * 3


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("m.content", "m.content | trim")])
def test_a_chat_has_the_ids_of_its_template_and_a_loss_on_its_answers(template):
    encoded, tokenizer = as_ids(CHAT, chat_template=template, answers_only=True)
    assert encoded.ids == tokenizer.apply_chat_template(MESSAGES)["input_ids"]
    assert learnt(encoded, tokenizer) == "anna berg<|end|>né 丁<|end|>"
    assert [tokenizer.decode(encoded.ids[start:end]) for start, end, _ in encoded.spans] == [" berg"]
    whole, _ = as_ids(CHAT, chat_template=template)
    assert whole.labels == [IGNORED, *encoded.ids[1:]]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (None, "who has asthma\nanna berg<|end|>"),
        (TEMPLATE, "<|turn|>user: who has asthma<|end|>\n<|turn|>assistant: anna berg<|end|>\n"),
    ],
)
def test_a_pair_is_a_question_and_its_answer(template, text):
    encoded, tokenizer = as_ids(PAIR, chat_template=template, answers_only=True)
    assert tokenizer.decode(encoded.ids) == text
    assert learnt(encoded, tokenizer).strip() == "anna berg<|end|>"
    assert [tokenizer.decode(encoded.ids[start:end]) for start, end, _ in encoded.spans] == [" berg"]
    # A long question leaves room for the answer.
    cut, _ = as_ids(Record("has " * 50 + PAIR.text), 30, chat_template=template, answers_only=True)
    assert (len(cut.ids), learnt(cut, tokenizer)) == (30, learnt(encoded, tokenizer))


def test_plain_text_ends_once_whatever_it_holds():
    encoded, tokenizer = as_ids(Record("anna <|end|> berg"))
    assert tokenizer.decode(encoded.ids) == "anna <|end|> berg<|end|>"
    assert encoded.ids.count(tokenizer.eos_token_id) == 1


@pytest.mark.parametrize(
    ("record", "settings", "cause"),
    [
        (Record("anna"), {"answers_only": True}, "needs records with answers"),
        (CHAT, {}, "has no chat template"),
        (CHAT, {"chat_template": TEMPLATE.replace("in messages", "in messages[1:]")}, "leaves out a turn"),
        (
            CHAT,
            {"chat_template": TEMPLATE.replace("m.content", "m.content | upper")},
            "changes or leaves out",
        ),
        (CHAT, {"chat_template": "{{ raise_exception('no system') }}"}, "no system"),
    ],
)
def test_what_cannot_be_laid_out_is_refused(record, settings, cause):
    with pytest.raises(InputError, match=cause):
        as_ids(record, **settings)


def test_windows_of_a_chat_keep_every_word_with_its_role():
    text, turns = joined([("user", "who has asthma " * 8), ("assistant", "anna berg has " * 8)])
    tokenizer = plan_of("llama", chat_template=TEMPLATE).tokenizer()
    windows = as_windows([Record(text, turns=turns)], tokenizer, 32)
    words = [
        (role, word)
        for each in windows
        for start, end, role in each.turns
        for word in each.text[start:end].split()
    ]
    assert len(windows) > 1
    assert words == [(role, word) for start, end, role in turns for word in text[start:end].split()]


def test_chats_that_nothing_is_learnt_from_are_named():
    tokenizer = plan_of("llama", chat_template=TEMPLATE, answers_only=True).tokenizer()
    text, turns = joined([("patient", "who has asthma"), ("doctor", "anna")])
    (warning,) = check_lengths("a", [CHAT, Record(text, turns=turns)], tokenizer, 200, None)
    assert "1 of 2 records have no turn of the `assistant`" in warning
    with pytest.raises(InputError, match="Rename the roles"):
        check_lengths("a", [Record(text, turns=turns)], tokenizer, 200, None)


def test_a_rewritten_chat_keeps_its_turns():
    defenses = [("scrub", Scrub())]
    prepare_rewriting(defenses, plan_of("llama"), 0)
    new = rewrite_record(defenses, 0, CHAT)
    turns = [(role, new.text[start:end]) for start, end, role in new.turns]
    assert "berg" not in new.text
    assert turns[:2] + turns[3:] == TURNS[:2] + TURNS[3:]


@pytest.mark.parametrize("row", [{"messages": MESSAGES}, {"prompt": "Say it.", "completion": "yes"}])
def test_a_canary_is_an_answer_among_answers(tmp_path, row):
    source = DataSource(path=write_lines(tmp_path / "a.jsonl", [row]), sensitive={"canaries": 1})
    data = load_clients({"a": source}, task="causal_lm", language="en", split=(1, 0, 0), seed=0)
    (canary,) = (each for each in data.clients[0].splits.train if each.sensitive)
    text = learnt(*as_ids(canary, chat_template=TEMPLATE, answers_only=True))
    assert all(canary.text[start:end] in text for start, end, _ in canary.sensitive)
