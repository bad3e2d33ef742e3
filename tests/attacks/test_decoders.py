"""The attacks on a decoder's update."""

import random
from dataclasses import replace

import pytest
import torch

from attacks.extract import complete
from attacks.untangle.prefixes.best_first import best_paths
from fedsim import Prompt
from fedsim.data import turns
from fedsim.data.chats import joined
from fedsim.data.records import Record
from tests.decoders import KINDS, TEMPLATE, capture, made_up, plan_of
from tests.helpers import RECORDS, attack, entries

LORA = {"name": "lora", "rank": 16}


def assert_read(row):
    assert (row["exact"], row["proven"], row["leak"]) == (100, True, "text")


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        *((kind, "causal_lm") for kind in (*KINDS, "mistral", "qwen3")),
        *((kind, "classification") for kind in KINDS),
    ],
)
def test_a_batch_is_read_exactly(tmp_path, kind, task):
    # Two share their start, and one starts with the same token twice.
    records = [
        *RECORDS[:3],
        replace(RECORDS[0], text="anna berg has fraud"),
        Record("aa has asthma", "legal"),
    ]
    assert_read(attack(capture(tmp_path, plan_of(kind, task), records), "untangle"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "setting",
    [
        {"defenses": [LORA], "warm_up": True, "records": RECORDS[1:2]},
        {"defenses": ["freeze_embeddings"]},
        {"upload": "weights"},
    ],
)
def test_other_updates_are_read_too(tmp_path, kind, setting):
    assert attack(capture(tmp_path, plan_of(kind), **setting), "untangle")["exact"] == 100


@pytest.mark.parametrize("kind", KINDS)
def test_more_tokens_than_the_model_is_wide_are_read_exactly(tmp_path, kind):
    rng, words = random.Random(0), RECORDS[0].text.split() + RECORDS[1].text.split()
    records = [Record(" ".join(rng.choices(words, k=rng.randint(7, 11)))) for _ in range(8)]
    row = attack(capture(tmp_path, plan_of(kind), [*records, Record("aa has asthma")]), "untangle")
    assert sum(len(each.text.split()) for each in records) > 64
    assert_read(row)


@pytest.mark.parametrize("kind", KINDS)
def test_more_words_than_an_adapters_rank_are_read_exactly(tmp_path, kind):
    folder = capture(tmp_path, plan_of(kind), made_up(4, 3), [{**LORA, "rank": 8}], warm_up=True)
    assert_read(attack(folder, "untangle"))


def test_a_path_gains_nothing_from_a_better_one_and_ends_before_a_loss():
    gains = {(1,): 3, (1, 2): 2, (1, 2, 3): -1, (1, 4): -1, (1, 4, 5): 2, (6,): -2, (6, 7): 1}
    assert best_paths(list(gains), list(gains.values())) == [((1, 2), 5), ((1, 4, 5), 1)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_without_a_loss_is_read_and_scored(tmp_path, kind):
    text, spans = joined([("user", RECORDS[0].text), ("assistant", "insulin")])
    records = [Record(text, turns=spans), Record(f"{RECORDS[2].text}\x1ffraud")]
    row = attack(
        capture(tmp_path, plan_of(kind, answers_only=True, chat_template=TEMPLATE), records, others=()),
        "untangle",
    )
    assert (row["rougeL"], row["proven"]) == (100, True)
    assert {RECORDS[0].text in each["truth"] for each in row["records"]} == {True, False}


@pytest.mark.parametrize("kind", [*KINDS, "qwen2"])
def test_a_last_token_is_read_though_it_is_only_a_label(tmp_path, kind, monkeypatch):
    def without_its_end(*arguments):
        pieces = turns.as_written(*arguments)
        return replace(pieces, suffix=[], has_loss=pieces.has_loss[:-1])

    monkeypatch.setattr("fedsim.data.tokenizing.as_written", without_its_end)
    assert_read(attack(capture(tmp_path, plan_of(kind)), "untangle"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "setting",
    [
        {"defenses": [{"name": "noise", "sigma": 1.0}]},
        {"records": made_up(30)},
        {"defenses": ["prune"]},
        {"defenses": [LORA, {"name": "noise", "sigma": 1.0}], "warm_up": True},
        {"defenses": [LORA, {"name": "noise", "sigma": 1e-3}], "warm_up": True},
        {"defenses": [{"name": "quantize", "bits": 1}]},
    ],
)
def test_nothing_is_certified_where_the_spans_prove_nothing(tmp_path, kind, setting):
    row = attack(capture(tmp_path, plan_of(kind), max_length=16, **setting), "untangle")
    assert row["status"] != "failed"
    assert not any(row["certified"] or ())


def test_a_new_adapter_shows_no_text(tmp_path):
    row = attack(capture(tmp_path, plan_of("llama"), defenses=[LORA]), "untangle")
    assert (row["status"], "until B has trained" in row["reason"]) == ("not_applicable", True)


@pytest.mark.parametrize("kind", [*KINDS, "mistral"])
def test_the_token_set_does_not_go_by_zeros(tmp_path, kind):
    row = attack(capture(tmp_path, plan_of(kind), RECORDS[:2]), "token_set")
    assert (row["token_recovery"], row["token_precision"]) == (100, 100)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("defenses", [[], [LORA], [{"name": "noise", "sigma": 0.05}]])
def test_members_are_confirmed(tmp_path, kind, defenses):
    records, steps = made_up(48), {"upload": "weights", "optimizer": "adamw", "lr": 1e-3, "steps": 2}
    training = {"batch_size": 4, **steps} if defenses == [LORA] else {}
    row = attack(capture(tmp_path, plan_of(kind), records[:8], defenses, records[8:], **training), "confirm")
    assert row["membership"]["auc"] > 0.9


@pytest.mark.parametrize("name", ["dlg", "lamp"])
def test_gradient_matching_says_that_it_does_not_apply(tmp_path, name):
    row = attack(capture(tmp_path, plan_of("gpt2", "classification")), name)
    assert (row["status"], row["reason"]) == (
        "not_applicable",
        "gradient matching covers encoders only. Try untangle.",
    )


@pytest.mark.parametrize("kind", [*KINDS, "mistral"])
@pytest.mark.parametrize("tunings", [[], ["prompt_tuning"], ["prefix_tuning"]])
@torch.no_grad()
def test_padded_completions_are_those_of_each_prompt_alone(kind, tunings):
    model, starts, expected = (
        plan_of(kind, tunings=entries(tunings)).build().eval(),
        [[5], [9, 8, 7, 6], [4, 30]],
        [],
    )
    for ids in map(list, starts):
        for _ in range(4):
            given = torch.tensor([ids])
            ids.append(
                int(model(input_ids=given, attention_mask=torch.ones_like(given)).logits[0, -1].argmax())
            )
        expected.append(ids[-4:])
    assert complete(model, [Prompt(ids, 4) for ids in starts]) == expected
