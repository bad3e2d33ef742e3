import time

import pytest
import torch

from attacks._engine import matching
from attacks._engine.engine import Engine
from attacks._engine.guess import Guess
from attacks._engine.search import Search
from attacks.dlg import Dlg
from attacks.lamp import Lamp
from attacks.tag import Tag
from attacks.token_set import TokenSet
from fedsim import AttackContext, Training, check_attack
from fedsim.attack.local_run import LocalRun
from fedsim.attack.observation import CaptureFolder
from fedsim.data.records import Record
from tests.helpers import RECORDS, attack, attack_all, capture, model_plan, observe

QUICK_LAMP = {"steps": 150, "init_draws": 10, "moves_every": 25, "move_candidates": 30, "lm_weight": 0}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize("each", [TokenSet(), Dlg(steps=3), Tag(steps=3), Lamp(**{**QUICK_LAMP, "steps": 3})])
def test_the_attacks_keep_the_contract(each):
    check_attack(each)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("task", ["classification", "ner"])
def test_lamp_recovers_a_short_record_with_nothing_granted(tmp_path, task, device):
    row = attack(capture(tmp_path, task=task), "lamp", device=device, **QUICK_LAMP)
    assert row["rouge1"] >= 60 > row["chance"]["rouge1"]
    assert row["knowledge"] == []


def test_it_stops_once_the_text_reproduces_the_gradient(tmp_path):
    folder = capture(tmp_path, [Record("severe chronic asthma", "medical")])
    row = attack(folder, "lamp", **{**QUICK_LAMP, "steps": 1000})
    assert row["exact"] == 100
    assert row["steps_run"] < 1000
    assert attack(folder, "lamp", **QUICK_LAMP, stop_early=False)["steps_run"] == 150


def test_lengths_and_label_are_inferred(tmp_path):
    observation = observe(capture(tmp_path, RECORDS[1:2]))
    (case,) = Dlg().read([observation], Engine(observation.model()), AttackContext())
    assert case.problem.frame.lengths == (11,)
    assert case.blank.labels.softmax(-1).flatten().tolist() == [1, 0, 0]


def test_class_counts_of_a_batch_are_inferred(tmp_path):
    observation = observe(
        capture(tmp_path, [RECORDS[0], RECORDS[3], RECORDS[1], Record(RECORDS[2].text, "medical")])
    )
    (case,) = Dlg().read([observation], Engine(observation.model()), AttackContext())
    assert sorted(case.blank.labels.argmax(-1).flatten().tolist()) == [0, 1, 1, 1]
    assert sorted(case.problem.frame.lengths) == [7, 7, 10, 11]


def test_the_rank_gives_the_length_under_frozen_embeddings(tmp_path):
    observation = observe(capture(tmp_path, RECORDS[1:2], defenses=["freeze_embeddings"]))
    (case,) = Dlg().read([observation], Engine(observation.model()), AttackContext())
    assert (case.problem.frame.lengths, case.notes) == ((11,), [])


def test_the_first_lora_round_is_matched_though_a_has_no_gradient(tmp_path):
    folder = capture(tmp_path, defenses=["lora"])
    assert not any(tensor.any() for name, tensor in observe(folder).reply().items() if "lora_A" in name)
    row = attack(folder, "lamp", **{**QUICK_LAMP, "steps": 10})
    assert row["status"] == "ok"
    assert "guessed" in " ".join(row["notes"])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_attacks_work_from_a_weight_difference(tmp_path, optimizer):
    folder = capture(tmp_path, upload="weights", optimizer=optimizer, lr=1e-3)
    tokens = attack(folder, "token_set")
    assert (tokens["token_recovery"], tokens["token_precision"]) == (100, 100)
    assert attack(folder, "lamp", **QUICK_LAMP)["rouge1"] >= 60


def test_stacked_captures_come_out_as_they_do_alone(tmp_path, monkeypatch):
    local_run = LocalRun(tmp_path, model_plan())
    for name, record in zip("abc", RECORDS, strict=False):
        local_run.capture(name, [record], Training(batch_size=1, dropout=0))
    options = {**QUICK_LAMP, "steps": 10, "restarts": 2}
    observations = CaptureFolder(local_run.folder.captures).observations()
    assert Lamp(**options).group(observations) == [observations]
    together = attack_all(local_run.folder, "lamp", **options)
    monkeypatch.setattr(matching, "_MOST_STACKED", 1)
    assert len(Lamp(**options).group(observations)) == 3
    alone = attack_all(local_run.folder, "lamp", **options)
    assert [row["texts"] for row in together] == [row["texts"] for row in alone]


def test_rounds_are_stacked_only_where_their_weights_are_equal(tmp_path):
    local_run = LocalRun(tmp_path, model_plan())
    for shift in (0, 1e-3, None):
        local_run.capture("a", RECORDS[:1], Training(batch_size=1, dropout=0))
        sent = CaptureFolder(local_run.folder.captures).observations()[0].weights()
        if shift is not None:
            local_run.next_round({name: tensor + shift for name, tensor in sent.items()})
    groups = Lamp().group(CaptureFolder(local_run.folder.captures).observations())
    assert [[each.round for each in group] for group in groups] == [[1, 2], [3]]


def test_an_attack_that_ran_out_of_time_resumes_to_the_same_end(tmp_path):
    observation = observe(capture(tmp_path / "run", RECORDS[:2], task="ner", dropout=None))
    lamp, saved = (
        Lamp(**{**QUICK_LAMP, "steps": 30, "moves_every": 8, "move_candidates": 5}),
        tmp_path / "saved",
    )
    whole = lamp.reconstruct(observation, AttackContext())

    def expire(done, total):
        if done == 13:
            object.__setattr__(short, "deadline", time.monotonic())

    short = AttackContext(checkpoints=saved, progress=expire)
    first = lamp.reconstruct(observation, short)
    assert first.steps_run == 13
    assert "ran out of time" in first.notes[-1]
    seen = []
    second = lamp.reconstruct(
        observation, AttackContext(checkpoints=saved, progress=lambda done, _: seen.append(done))
    )
    assert (seen[0], second.ids) == (14, whole.ids)
    assert not saved.exists()


def test_dropout_masks_are_learned_only_by_the_adaptive_attack(tmp_path):
    folder, left = capture(tmp_path, dropout=0.3), {}
    for adaptive in (True, False):
        observation, lamp = observe(folder, adaptive), Lamp(adaptive=adaptive)
        matcher = lamp.make_matcher(observation, torch.device("cpu"))
        (case,) = lamp.read([observation], matcher, AttackContext())
        search = Search(matcher, [case], case.random_guesses(1, case.generator(), 1.0), lamp.lr, None)
        with torch.no_grad():
            for _ in range(100):
                search.step(1.0)
        left[adaptive] = float(search.best_distance)
        assert bool(search.guess.masks.numel()) == adaptive
    assert left[True] < left[False] / 2


def test_bfloat16_stays_close_to_float32(tmp_path, monkeypatch):
    observation, values = observe(capture(tmp_path)), []
    for precision in ("float32", "bfloat16"):
        lamp = Lamp(precision=precision)
        matcher = lamp.make_matcher(observation, torch.device("cpu"))
        (case,) = lamp.read([observation], matcher, AttackContext())
        values.append(
            matcher.value_and_grad([case.problem], case.random_guesses(1, case.generator(), 1.0))[
                1
            ].embeddings
        )
    assert 0 < (values[0] - values[1]).norm() < 0.1 * values[0].norm()


def test_a_search_that_diverges_has_failed_and_scores_nothing(tmp_path, monkeypatch):
    def not_a_number(self, matcher, case, restart, context):
        return Guess(torch.full_like(case.blank.embeddings, torch.nan), *case.blank[1:])

    monkeypatch.setattr(Dlg, "start", not_a_number)
    row = attack(capture(tmp_path), "dlg", steps=2)
    assert (row["status"], row["rougeL"]) == ("failed", None)
    assert "diverged" in row["reason"]


def test_a_reduced_budget_is_a_caveat():
    assert Dlg().prepare("en") == []
    assert "steps 10 of 5,000" in Dlg(steps=10).prepare("en")[0]


def test_the_rate_decays_every_fifty_steps():
    assert [Lamp()._decay_at(step) for step in (49, 50, 100)] == pytest.approx([1, 0.89, 0.89**2])
    assert [Dlg(steps=200, decay="linear")._decay_at(step) for step in (49, 50, 199)] == [1, 0.75, 0.25]


@needs_gpu
def test_a_step_never_waits_for_the_gpu(tmp_path):
    observation, lamp, device = observe(capture(tmp_path, dropout=None)), Lamp(), torch.device("cuda")
    matcher = lamp.make_matcher(observation, device)
    (case,) = lamp.read([observation], matcher, AttackContext(device=device))
    search = Search(
        matcher, [case], case.random_guesses(1, case.generator(), 1.0), 0.01, lamp.penalty(matcher)
    )
    search.step(1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        search.step(1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert search.best_distance.isfinite().all()


@pytest.mark.parametrize("each", [Lamp(), Tag()])
def test_a_step_reads_no_value_back(tmp_path, each):
    """What would make a GPU wait shows on a CPU too, as these operations."""
    observation = observe(capture(tmp_path, RECORDS[:2], dropout=None, defenses=["clip", "prune"]))
    matcher = each.make_matcher(observation, torch.device("cpu"))
    (case,) = each.read([observation], matcher, AttackContext())
    search = Search(
        matcher, [case], case.random_guesses(1, case.generator(), 1.0), 0.01, each.penalty(matcher)
    )
    search.step(1.0)
    with torch.profiler.profile() as profile:
        matcher.value_and_grad(search.problems, search.guess)
    called = {event.key for event in profile.key_averages()}
    assert "aten::bmm" in called
    assert not called & {"aten::_local_scalar_dense", "aten::nonzero"}
