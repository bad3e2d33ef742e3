"""Verdicts and the gate, on real attacks."""

import shutil

import pytest

from fedsim import InputError, Reconstruction
from fedsim.base.errors import GateTripped
from fedsim.scoring.gate import Gate
from fedsim.scoring.verdict import judge
from fedsim.store.truth import Truth
from fedsim.workflow.audit import AttackSettings, attack_stored
from tests.experiments.running import command, results, write_config
from tests.grid import run_job
from tests.helpers import RECORDS, capture, entries

NOISE = {"name": "noise", "sigma": 1}
BOTH = ("token_set", "untangle")


def audited(path, attacks=BOTH, control=True, records=RECORDS[:1], **setting):
    folder = capture(path, records, **setting)
    return attack_stored(folder.path, entries(attacks), AttackSettings(control=control), True)


def verdict(path, *arguments, **setting):
    (only,) = audited(path, *arguments, **setting)["verdicts"]
    return only


def test_an_undefended_update_leaks_and_needs_no_control(tmp_path):
    found = audited(tmp_path)
    assert (found["verdicts"][0]["verdict"], found["verdicts"][0]["leak"], found["controls"]) == (
        "leaks",
        "text",
        [],
    )
    with pytest.raises(GateTripped, match=r"nerr is 100\.0, above 5"):
        Gate.parse(["nerr=5"], False).apply(found)
    found["attacks"][1]["chance"]["rougeL"] = 20
    Gate.parse(["rougeL=80"], True).apply(found)
    with pytest.raises(GateTripped, match="rougeL is 100"):
        Gate.parse(["rougeL=80"], False).apply(found)


def test_a_finding_names_the_score_that_it_rests_on(tmp_path):
    row = {**audited(tmp_path)["attacks"][1], "rougeL": 5, "best_rougeL": 5, "exact": 0}
    (only,) = judge(row["contributors"], [row])
    assert (only["leak"], "an NERR of 100" in only["reasons"][0]) == ("text", True)


def test_no_leak_is_found_only_beside_a_control_that_leaks(tmp_path):
    found = audited(tmp_path, defenses=[NOISE])
    assert found["verdicts"][0]["verdict"] == "no leak found"
    assert found["attacks"][1]["control"]["rougeL"] == 100
    assert not (tmp_path / "control/captures").exists()
    Gate.parse(["nerr=5"], False).apply(found)
    with pytest.raises(InputError, match="nerr_numeric is undefined"):
        Gate.parse(["nerr_numeric=5"], False).apply(found)


def test_a_token_set_is_a_leak_though_no_sentence_comes_back(tmp_path):
    found = audited(tmp_path, ["token_set"], defenses=[{"name": "prune", "ratio": 0.9}])
    assert (found["verdicts"][0]["verdict"], found["verdicts"][0]["leak"]) == ("leaks", "tokens")
    with pytest.raises(GateTripped, match="inconclusive"):
        Gate.parse(["nerr=5"], False).apply(found)


@pytest.mark.parametrize(
    "attack",
    [
        {"name": "untangle", "rounds": 1},
        {"name": "untangle", "max_seconds": 1e-6},
        {"name": "dlg", "steps": 1},
        {"name": "dlg", "max_seconds": 1e-6},
    ],
    ids=str,
)
def test_too_small_a_budget_is_inconclusive(tmp_path, attack):
    found = audited(tmp_path, [attack] if attack["name"] == "untangle" else [*BOTH, attack], defenses=[NOISE])
    (only,) = found["verdicts"]
    assert (only["verdict"], "too small a budget" in " ".join(only["reasons"]), bool(only["try"])) == (
        "inconclusive",
        True,
        True,
    )
    with pytest.raises(GateTripped, match="inconclusive"):
        Gate.parse(["nerr=100"], False).apply(found)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"control": False}, "not tried on the same batches"),
        ({"attacks": ["token_set"]}, "was not run"),
        (
            {"attacks": [{"name": "untangle", "adaptive": False}], "defenses": ["freeze_embeddings", NOISE]},
            "did not allow",
        ),
        ({"records": RECORDS * 6}, "more tokens than"),
        (
            {
                "records": RECORDS[:2],
                "batch_size": 1,
                "defenses": [{"name": "local_steps", "steps": 2}, NOISE],
            },
            "2 local steps",
        ),
        ({"defenses": [NOISE, "prune"]}, "weak against dropped entries"),
        ({"defenses": ["lora"]}, "gave no result"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unfair_test_is_inconclusive(tmp_path, setting, reason):
    only = verdict(tmp_path, **{"defenses": [NOISE], **setting})
    assert (only["verdict"], reason in " ".join(only["reasons"])) == ("inconclusive", True), only


def test_a_control_that_fails_too_is_inconclusive(tmp_path, monkeypatch):
    monkeypatch.setattr("attacks.untangle.Untangle._rebuild", lambda *_: Reconstruction(ids=[]))
    only = verdict(tmp_path, defenses=[NOISE])
    assert (only["verdict"], "also fails" in only["reasons"][0]) == ("inconclusive", True)


def test_without_truth_only_a_proof_counts(tmp_path):
    for name, defenses, wanted in (("bare", [], "leaks"), ("noisy", [NOISE], "inconclusive")):
        folder = capture(tmp_path / name, defenses=defenses)
        shutil.rmtree(folder.path / "truth")
        assert (
            attack_stored(folder.path, entries(BOTH), AttackSettings(), False)["verdicts"][0]["verdict"]
            == wanted
        )


def test_the_control_of_lora_is_full_fine_tuning_of_the_same_model(tmp_path):
    job = {
        "defenses": ["lora"],
        "rounds": 2,
        "capture": {"rounds": [2]},
        "server": {"lr": 0.01},
        "batch_size": 1,
    }
    found = run_job(tmp_path / "run", **job, attacks=["token_set"], baseline=True)
    assert [(row["status"], row["control"]["token_recovery"]) for row in found["attacks"]] == [
        ("not_applicable", 100)
    ] * 2
    twin = results(tmp_path / "run/baseline")
    assert (found["baseline"], twin["rounds"][1]["replies"]["a"]["defenses"]) == (twin["utility"], [])


@pytest.mark.parametrize(
    ("flag", "message"),
    [("ner=5", "Did you mean 'nerr'"), ("nerr=x", "0 to 100"), ("nerr=5", "undefined for 'a'")],
)
def test_a_gate_that_cannot_work_is_exit_2_before_any_training(tmp_path, flag, message):
    (tmp_path / "a.csv").write_text("text,label\nthe food was cold,bad\na lovely long evening,good\n")
    config = write_config(tmp_path, clients={"a": "a.csv"}, task="classification", attacks=["token_set"])
    done = command(tmp_path, "fedsim", "run", config, "--fail-above", flag)
    assert (done.returncode, message in done.stderr, (tmp_path / "runs").exists()) == (2, True, False)


def test_an_exact_token_set_leaks_even_where_other_records_hold_the_same_words(tmp_path):
    folder = capture(tmp_path)
    truth = Truth.load(folder.truth("a", 1))
    truth.model_copy(update={"decoys": [[truth.records[0].ids]]}).save(folder.truth("a", 1))
    assert (
        attack_stored(folder.path, entries(["token_set"]), AttackSettings(), False)["verdicts"][0]["leak"]
        == "tokens"
    )


def test_an_empty_batch_decides_nothing(tmp_path):
    rows = audited(tmp_path, defenses=[NOISE])["attacks"]
    empty = [{**row, "round": 2, "tokens": 0, "scored": False} for row in rows]
    assert [judge([], each)[0]["verdict"] for each in (rows, rows + empty)] == ["no leak found"] * 2
    assert judge(["a"], empty)[0]["verdict"] == "inconclusive"


def test_two_unfair_tries_do_not_add_up_to_a_fair_one(tmp_path):
    tries = [{"name": "untangle", "rounds": 1}, {"name": "untangle", "adaptive": False}]
    assert verdict(tmp_path, tries, defenses=[NOISE])["verdict"] == "inconclusive"


def test_a_starved_attack_does_not_pass_the_gate_by_leaking_a_little(tmp_path):
    found = audited(tmp_path, [{"name": "untangle", "max_seconds": 1e-6}], records=RECORDS[:2])
    assert (found["verdicts"][0]["leak"], found["attacks"][0]["exact"] < 99) == ("text", True)
    with pytest.raises(GateTripped, match="too small a budget"):
        Gate.parse(["exact=99"], False).apply(found)


def test_a_proof_that_the_truth_contradicts_is_inconclusive(tmp_path):
    folder, other = capture(tmp_path / "run", defenses=["clip"]), capture(tmp_path / "other", RECORDS[1:2])
    truth = Truth.load(other.truth("a", 1))
    truth.model_copy(update={"decoys": truth.decoys[:1]}).save(folder.truth("a", 1))
    (only,) = attack_stored(folder.path, entries(BOTH), AttackSettings(), False)["verdicts"]
    assert (only["verdict"], "the truth does not hold it" in only["reasons"][0]) == ("inconclusive", True)
