"""untangle as a whole, on the tiny BERT."""

import pkgutil
import random
import time

import pytest
import torch

from attacks.untangle import Untangle
from benchmarks.untangle import STAGES, without
from fedsim import AttackContext, Training, check_attack
from fedsim.attack.local_run import LocalRun
from fedsim.base.files import write_tensors
from fedsim.data.records import PAIR_DIVIDER, PAIR_SEPARATOR, Record
from fedsim.models.families import Family
from fedsim.store.captures import read_reply, reply_file
from tests.helpers import RECORDS, attack, attack_all, capture, entries, model_plan, observe

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def replace_reply(folder, change):
    path = folder.captures / "a-r1.json"
    changed = {name: change(tensor) for name, tensor in read_reply(path).items()}
    # As if the client had sent it. Zeros would otherwise be taken for damage.
    write_tensors(reply_file(path), changed, nonzero="0")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("task", ["classification", "ner"])
def test_a_batch_comes_back_whole_and_certified(tmp_path, task, device):
    row = attack(capture(tmp_path, RECORDS, task), "untangle", device=device)
    assert (row["exact"], row["nerr"], row["knowledge"]) == (100, 100, [])
    assert row["certified"] == [True] * 4
    assert [row["texts"][pair["index"]] for pair in row["records"]] == [
        pair["truth"] for pair in row["records"]
    ]


@pytest.mark.parametrize(
    "setting",
    [
        {"dropout": None},
        {"defenses": ["freeze_embeddings"]},
        {"defenses": [{"name": "freeze_embeddings", "words_only": True}]},
        {"defenses": ["clip", {"name": "noise", "sigma": 1e-6}]},
        {"defenses": [{"name": "noise", "sigma": 1e-6}, {"name": "clip", "max_norm": 1e-4}]},
        {"upload": "weights"},
        {"upload": "weights", "batch_size": 2, "steps": 2},
    ],
    ids=str,
)
def test_it_works_in_other_settings(tmp_path, setting):
    row = attack(capture(tmp_path, RECORDS, **setting), "untangle")
    assert row["rougeL"] >= 85
    assert row["adaptive"]


def test_granted_lengths_are_kept(tmp_path):
    row = attack(capture(tmp_path, RECORDS, dropout=0.5), "untangle", knowledge=["lengths"])
    lengths = sorted(len(text.split()) for text in row["texts"])
    assert lengths == sorted(len(each.text.split()) for each in RECORDS)


@pytest.mark.parametrize("seed", range(4))
def test_near_copies_are_never_certified_wrongly(tmp_path, seed):
    texts = [f"{who} was seen in the {where} on {day}" for who, where, day in NEAR_COPIES]
    row = attack(capture(tmp_path, [Record(text, "legal") for text in texts]), "untangle", seed=seed)
    certified = [text for text, sure in zip(row["texts"], row["certified"], strict=True) if sure]
    assert certified
    assert len(set(certified)) == len(certified)
    assert set(certified) <= set(texts)


NEAR_COPIES = [
    ("anna", "clinic", "monday"),
    ("anna", "clinic", "friday"),
    ("tom", "clinic", "monday"),
    ("tom", "court", "sunday"),
    ("tom", "court", "sunday"),
]


def test_nothing_is_certified_under_dropout(tmp_path):
    row = attack(capture(tmp_path, RECORDS, dropout=None), "untangle")
    assert not any(row["certified"])
    assert 0.5 < max(row["confidence"]) < 1


def test_a_zero_gradient_is_not_applicable(tmp_path):
    folder = capture(tmp_path, RECORDS)
    replace_reply(folder, torch.zeros_like)
    row = attack(folder, "untangle")
    assert (row["status"], row["rougeL"]) == ("not_applicable", None)


@pytest.mark.parametrize("defenses", [[], ["freeze_embeddings"], ["lora"]], ids=str)
@pytest.mark.parametrize("adaptive", [True, False])
def test_pure_noise_gives_nothing_confident(tmp_path, defenses, adaptive):
    # LoRA's first round shows its inputs only from the second step on.
    steps = 2 if defenses == ["lora"] else 1
    folder = capture(tmp_path, RECORDS, defenses=defenses, max_length=16, batch_size=4 // steps, steps=steps)
    generator = torch.Generator().manual_seed(0)
    replace_reply(folder, lambda tensor: 1e-3 * torch.randn(tensor.shape, generator=generator))
    row = attack(folder, "untangle", adaptive=adaptive)
    assert row["status"] == "ok"
    assert max(row["confidence"], default=0) < 0.2
    assert not any(row["certified"])


@pytest.mark.parametrize(
    "defense", ["prune", {"name": "quantize", "bits": 1}, {"name": "quantize", "bits": 4}, "dp_sgd"], ids=str
)
def test_a_distorted_update_is_attacked_and_never_certified(tmp_path, defense):
    row = attack(capture(tmp_path, RECORDS, defenses=[defense]), "untangle")
    assert row["status"] == "ok"
    assert not any(row["certified"])
    assert row["notes"]


@pytest.mark.parametrize("method", ["random", "magnitude"])
@pytest.mark.parametrize("ratio", [0.999, 0.9999])
def test_pruning_whole_tensors_away_does_not_crash_it(tmp_path, method, ratio):
    folder = capture(tmp_path, RECORDS, defenses=[{"name": "prune", "method": method, "ratio": ratio}])
    row = attack(folder, "untangle", rounds=2)
    assert row["status"] == "ok", row["reason"]


def test_out_of_time_it_returns_its_draft(tmp_path):
    observation = observe(capture(tmp_path, RECORDS))
    found = Untangle().reconstruct(observation, AttackContext(deadline=time.monotonic()))
    assert (len(found.ids), found.steps_run, max(found.confidence)) == (4, 0, 0)
    assert "max_seconds" in found.notes[0]


def test_too_many_tokens_are_placed_and_said_to_be_unlinked(tmp_path):
    words = " ".join(each.text for each in RECORDS * 2).split()
    records = [Record(" ".join(random.Random(seed).sample(words, 50)), "legal") for seed in range(16)]
    folder = capture(tmp_path, records)
    row = attack(folder, "untangle")
    assert row["token_recovery"] > 90
    assert "too many tokens" in row["notes"][0]
    late = Untangle().reconstruct(observe(folder), AttackContext(deadline=time.monotonic()))
    assert late.cut_short


@pytest.mark.parametrize("freeze_a", [False, True])
def test_lora_shows_its_text_in_the_first_round_and_later(tmp_path, freeze_a):
    local_run = LocalRun(tmp_path, model_plan(), entries([{"name": "lora", "freeze_a": freeze_a}]))
    training = Training(batch_size=1, dropout=0, max_length=12)
    for _ in range(2):
        local_run.capture("a", RECORDS[1:2], training)
        row = attack(local_run.folder, "untangle")
        assert (row["exact"], bool(row["weaknesses"])) == (100, True)
        local_run.warm_up([RECORDS[2:]], lr=1e-3)


@pytest.mark.parametrize("lr", [1e-1, 1e-2, 1e-3, 3e-4])
def test_the_rounding_of_loras_weights_does_not_lengthen_a_record(tmp_path, lr):
    local_run = LocalRun(tmp_path, model_plan("ner"), entries(["lora"]))
    local_run.warm_up([RECORDS[2:]], lr=1e-3)
    local_run.capture("a", RECORDS[1:2], Training(batch_size=1, dropout=0, upload="weights", lr=lr))
    assert attack(local_run.folder, "untangle")["exact"] == 100


def test_loras_b_alone_after_adam_is_refused_for_that_reason(tmp_path):
    adam = {"upload": "weights", "optimizer": "adamw", "lr": 1e-3, "steps": 2, "batch_size": 1}
    row = attack(
        capture(tmp_path, RECORDS[:2], defenses=[{"name": "lora", "freeze_a": True}], **adam), "untangle"
    )
    assert (row["status"], "Adam" in row["reason"]) == ("not_applicable", True)


PAIRS = [
    ("a man plays the guitar on the street", "the man is making music"),
    ("two dogs run", "the dogs are asleep in a small kennel"),
    ("the court found tom guilty of fraud in may", "tom was acquitted"),
    ("anna has asthma and takes no pills", "anna is ill"),
]


@pytest.mark.parametrize(
    "setting",
    [{}, {"dropout": None}, {"defenses": ["freeze_embeddings"]}, {"segments": False}],
    ids=str,
)
def test_both_texts_of_a_pair_come_back(tmp_path, monkeypatch, setting):
    if not setting.get("segments", True):
        monkeypatch.setattr(Family, "set_segments", lambda *_: None)
    plan = model_plan().model_copy(update={"pairs": True})
    local_run = LocalRun(tmp_path, plan, entries(setting.get("defenses", ())))
    records = [Record(PAIR_SEPARATOR.join(pair), "legal") for pair in PAIRS]
    local_run.capture("a", records, Training(batch_size=4, dropout=setting.get("dropout", 0)), others=RECORDS)
    row = attack(local_run.folder, "untangle")
    # Without the tables nothing shows a word's segment. The second text then fares worse, and it says so.
    is_frozen = "defenses" in setting
    assert row["rougeL_first"] >= 80
    # Under dropout it ranges from 70 to 100 with the masks and the CPU. Chance is 30.
    assert is_frozen or row["rougeL_second"] >= (60 if "dropout" in setting else 80)
    assert any("pairs" in each for each in row["weaknesses"]) == is_frozen
    if not setting:
        assert sorted(row["texts"]) == sorted(map(PAIR_DIVIDER.join, PAIRS))
        assert all(row["certified"])


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"upload": "weights"},
        {"upload": "weights", "optimizer": "adamw", "lr": 1e-3},
        {"upload": "weights", "defenses": [{"name": "lora", "train_embeddings": True}]},
    ],
    ids=str,
)
def test_several_local_steps_under_lora_are_attacked(tmp_path, setting):
    folder = capture(tmp_path, batch_size=1, steps=2, max_length=16, **{"defenses": ["lora"], **setting})
    row = attack(folder, "untangle", rounds=2)
    assert row["status"] == "ok", row["reason"]


def test_an_attack_on_loras_b_under_noise_reads_nothing_and_claims_nothing(tmp_path):
    row = attack(
        capture(tmp_path, defenses=["lora", {"name": "noise", "sigma": 100}], max_length=12), "untangle"
    )
    assert (row["leak"], max(row["confidence"]), bool(row["weaknesses"])) == (None, 0, True)


def test_a_poisson_batchs_size_is_estimated(tmp_path):
    local_run = LocalRun(tmp_path, model_plan(), entries([{"name": "dp_sgd", "noise_multiplier": 0}]))
    for seed in range(4):
        local_run.capture(f"c{seed}", RECORDS, Training(batch_size=2, dropout=0), seed=seed)
    rows = [row for row in attack_all(local_run.folder, "untangle") if row["scored"]]
    assert {len(row["records"]) for row in rows} - {2}
    assert all(row["exact"] == 100 and "estimated" in row["notes"][0] for row in rows)


def test_an_epoch_of_adam_comes_back_as_many_texts_as_it_had_records(tmp_path):
    words = " ".join(each.text for each in RECORDS).split()
    records = [Record(" ".join(random.Random(seed).sample(words, 6)), "legal") for seed in range(16)]
    training = {"upload": "weights", "optimizer": "adamw", "lr": 5e-5, "sampling": "epochs"}
    row = attack(capture(tmp_path, records, batch_size=4, steps=4, **training), "untangle", rounds=1)
    assert 13 <= len(row["texts"]) <= 18


@pytest.mark.parametrize(
    ("setting", "tokens"),
    [({}, 409), ({"dropout": None}, 170), ({"defenses": ["freeze_embeddings"]}, 170)],
    ids=str,
)
def test_it_claims_its_longer_reach_only_where_anchors_are_exact(tmp_path, setting, tokens):
    assert Untangle().reach(observe(capture(tmp_path, **setting))) == (tokens, 1)


def test_it_keeps_the_contract():
    check_attack(Untangle())


@pytest.mark.parametrize("stage", STAGES)
def test_the_benchmark_can_turn_each_stage_off_and_on_again(stage):
    def current():
        return [pkgutil.resolve_name(f"attacks.untangle.{name}") for name in STAGES[stage]]

    before = current()
    with without(stage):
        assert current() == list(STAGES[stage].values())
    assert current() == before


def test_onednn_changes_no_record(tmp_path, monkeypatch):
    folder = capture(tmp_path, RECORDS, "ner", dropout=None)
    plain = attack(folder, "untangle")
    monkeypatch.setattr("attacks._engine.matmul._SMALLEST_FOR_ONEDNN", 0)
    assert attack(folder, "untangle", rounds=51)["texts"] == plain["texts"]
