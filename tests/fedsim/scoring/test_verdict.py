"""Verdicts and the gate, on real attacks."""

import json
import shutil

import pytest

from fedsim import InputError, Reconstruction
from fedsim.base.errors import GateTripped
from fedsim.config.schema import DEFAULT_ATTACKS
from fedsim.data.records import Record
from fedsim.scoring.gate import Gate
from fedsim.scoring.leaks import mark_leaks
from fedsim.scoring.verdict import judge
from fedsim.store.results import Results
from fedsim.store.truth import Truth
from fedsim.workflow.audit import AttackSettings, attack_stored
from fedsim.workflow.reporting import report_on
from tests.experiments.running import command, results, write_config
from tests.grid import run_job
from tests.helpers import RECORDS, capture, entries

NOISE = {"name": "noise", "sigma": 10}
BOTH = ("token_set", "untangle")
ROLL = """
import torch
from fedsim import Defense

class Roll(Defense):
    def protect(self, update, generator):
        return {name: tensor.roll(1, 0) for name, tensor in update.items()}

    def allow_for(self, view):
        return view

class Drown(Defense):
    def protect(self, update, generator):
        return {name: torch.normal(each, 10, generator=generator) for name, each in update.items()}

    def allow_for(self, view):
        return view.with_noise(dict.fromkeys(view.update, 10))
"""


def attacked(folder, attacks=BOTH, control=True):
    return attack_stored(folder.path, entries(attacks), AttackSettings(control=control), True)


def audited(path, attacks=BOTH, control=True, records=RECORDS[:1], **setting):
    return attacked(capture(path, records, **setting), attacks, control)


def verdict(path, *arguments, **setting):
    (only,) = audited(path, *arguments, **setting).verdicts
    return only


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return audited(tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="module")
def drowned(tmp_path_factory):
    path = tmp_path_factory.mktemp("drowned")
    found = audited(path, defenses=[NOISE])
    assert not (path / "control/captures").exists()
    return found


def test_an_undefended_update_leaks_and_needs_no_control(bare):
    found = bare.model_copy(deep=True)
    assert (found.verdicts[0].verdict, found.verdicts[0].leak, found.controls) == ("leaks", "text", [])
    assert {each.verdict for each in found.verdicts[0].findings.values()} == {"leaks"}
    with pytest.raises(GateTripped, match=r"nerr is 100\.0, above 5"):
        Gate.parse(["nerr=5"], False).apply(found)
    found.attacks[1].chance.rougeL = 20
    Gate.parse(["rougeL=80"], True).apply(found)
    with pytest.raises(GateTripped, match="rougeL is 100"):
        Gate.parse(["rougeL=80"], False).apply(found)


def test_a_finding_names_the_score_that_it_rests_on(bare):
    row = bare.attacks[1].model_copy(update={"rougeL": 5, "best_rougeL": 5, "exact": 0})
    (only,) = judge(row.contributors, [row])
    assert only.leak == "text"
    assert "an NERR of 100" in only.reasons[0]


def test_among_few_records_only_an_attack_that_cannot_know_them_is_believed(bare):
    nearly = {
        "rougeL": 74,
        "exact": 0,
        "proven": False,
        "stands_clear": False,
        "telltale": None,
        "p_value": 0.01,
    }
    rows = [bare.attacks[1].model_copy(update={**nearly, "knows_no_records": each}) for each in (True, False)]
    mark_leaks(rows)
    assert [row.leak for row in rows] == ["text", None]


def test_no_leak_is_found_only_after_a_test_of_membership_and_beside_a_control_that_leaks(drowned):
    (only,) = drowned.verdicts
    assert only.verdict == "no leak found"
    assert [row.attack for row in drowned.attacks] == [*BOTH, "confirm"]
    assert "rules out an AUC above" in only.reasons[1]
    assert drowned.attacks[1].control.rougeL == 100
    text = only.findings["text"]
    assert (text.records.exposed, text.control.records.exposed) == (0, 1)
    Gate.parse(["nerr=5"], False).apply(drowned)
    with pytest.raises(InputError, match="nerr_numeric is undefined"):
        Gate.parse(["nerr_numeric=5"], False).apply(drowned)
    assert judge([], drowned.attacks[:2])[0].verdict == "inconclusive"


@pytest.mark.parametrize(
    "defenses",
    [
        ["freeze_embeddings"],
        ["freeze_embeddings", {"name": "noise", "sigma": 1e-3}],
        [{"name": "clip", "max_norm": 1e-22}],
    ],
    ids=str,
)
def test_a_failed_search_is_not_taken_for_absence(tmp_path, defenses):
    (tmp_path / "a.csv").write_text(
        "text,label\nhiv positive,a\ndrug overdose,b\nchest pain,a\nlung cancer,b\n"
    )
    job = {
        "task": "classification",
        "batch_size": 1,
        "split": [1, 0, 0],
        "dropout": True,
        "defenses": defenses,
    }
    found = run_job(tmp_path / "run", clients={"a": str(tmp_path / "a.csv")}, attacks=DEFAULT_ATTACKS, **job)
    assert found["verdicts"][0]["verdict"] == "leaks"
    with pytest.raises(GateTripped):
        Gate.parse(["rougeL=5"], False).apply(Results.load(tmp_path / "run/results.json"))


def test_a_plug_in_is_held_to_its_claim_and_a_verdict_that_rests_on_it_says_so(tmp_path):
    (tmp_path / "mine.py").write_text(ROLL)
    rolled, honest = (
        verdict(tmp_path / name, defenses=[f"{tmp_path}/mine.py:{name}"]) for name in ("Roll", "Drown")
    )
    assert rolled.verdict != "no leak found"
    assert "does not hold" in " ".join(rolled.doubts)
    assert honest.verdict == "no leak found"
    assert "own claim" in honest.reasons[-1]


def test_a_record_without_a_word_is_judged_and_scored_again(tmp_path):
    found = audited(tmp_path, records=[Record("?!#$", "legal")])
    assert (found.verdicts[0].verdict, found.attacks[1].rougeL, found.attacks[1].exact) == (
        "leaks",
        None,
        100,
    )
    (tmp_path / "results.json").unlink()
    report_on(tmp_path, redact=False)
    assert results(tmp_path)["verdicts"] == found.as_data()["verdicts"]


def test_a_token_set_is_a_leak_though_no_sentence_comes_back(tmp_path):
    found = audited(tmp_path, ["token_set"], defenses=[{"name": "prune", "ratio": 0.9}])
    (only,) = found.verdicts
    assert (only.verdict, only.leak) == ("leaks", "tokens")
    assert (only.findings["text"].verdict, only.findings["words"].verdict) == ("inconclusive", "leaks")
    assert {kind: (own.exposed, own.of) for kind, own in only.findings["words"].by_type.items()} == {
        "name": (1, 1),
        "disease": (1, 1),
    }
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
    (only,) = found.verdicts
    assert only.verdict == "inconclusive"
    assert "too small a budget" in " ".join(only.reasons)
    assert only.remedies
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
        ({"records": RECORDS * 12}, "more tokens than"),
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
    assert only.verdict == "inconclusive"
    assert reason in " ".join(only.reasons)


def test_a_control_that_fails_too_is_inconclusive(tmp_path, monkeypatch):
    monkeypatch.setattr("attacks.untangle.Untangle._rebuild", lambda *_: Reconstruction(ids=[]))
    only = verdict(tmp_path, defenses=[NOISE])
    assert only.verdict == "inconclusive"
    assert "also fails" in only.reasons[0]


def test_without_truth_only_a_proof_counts(tmp_path):
    for name, defenses, wanted in (("bare", [], "leaks"), ("noisy", [NOISE], "inconclusive")):
        folder = capture(tmp_path / name, defenses=defenses)
        shutil.rmtree(folder.path / "truth")
        assert attacked(folder, DEFAULT_ATTACKS).verdicts[0].verdict == wanted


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
    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "runs").exists()


def test_an_exact_token_set_leaks_even_where_other_records_hold_the_same_words(tmp_path):
    folder = capture(tmp_path)
    truth = Truth.load(folder.truth("a", 1))
    truth.model_copy(update={"decoys": [[truth.records[0].ids]], "others": truth.records}).save(
        folder.truth("a", 1)
    )
    assert attacked(folder, ["token_set"]).verdicts[0].leak == "tokens"


def test_the_clients_of_a_mean_count_its_records_once(tmp_path, capsys):
    run_job(
        tmp_path, defenses=["secure_aggregation"], attacks=["token_set"], task="classification", control=False
    )
    (row,) = Results.load(tmp_path / "results.json").attacks
    values = sum(each.of for each in row.exposed_spans.values())
    assert f" {values} of {values} identifiers exposed" in capsys.readouterr().out


def test_a_strong_test_of_membership_settles_only_what_nothing_else_contradicts(drowned):
    tokens, text, test = (row.model_copy(deep=True) for row in drowned.attacks)
    strong = {
        "members": 100,
        "non_members": 100,
        "auc": 0.5,
        "auc_interval": (0.42, 0.58),
        "auc_at_most": 0.57,
    }
    test.membership, text.weaknesses = test.membership.model_copy(update=strong), ["pruning"]
    assert judge([], [tokens, text, test])[0].verdict == "no leak found"
    assert judge([], [tokens.model_copy(update={"leak": "tokens"}), text, test])[0].doubts
    test.membership.auc, test.membership.auc_interval = 0.1, (0.06, 0.16)
    assert judge([], [tokens, text, test])[0].verdict == "inconclusive"


def test_a_config_that_cannot_pass_is_warned_of_and_the_log_quotes_no_record(tmp_path):
    rows = [
        {"text": f"Mira Holt moved in {year}", "label": [[0, 8 + (year > 0), "PER"]]} for year in range(9)
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = write_config(tmp_path, clients={"a": "a.jsonl"}, attacks=["token_set"])
    done = command(tmp_path, "fedsim", "run", config, "--fail-above", "token_recovery=5")
    assert done.returncode == 3
    assert "cannot get `no leak found`" in done.stderr
    assert "cuts through a word" in done.stderr
    assert "mira" not in (done.stdout + done.stderr).lower()


def test_an_empty_batch_decides_nothing(drowned):
    rows = drowned.attacks
    empty = [row.model_copy(update={"round": 2, "tokens": 0, "scored": False}) for row in rows]
    assert [judge([], each)[0].verdict for each in (rows, rows + empty)] == ["no leak found"] * 2
    assert judge(["a"], empty)[0].verdict == "inconclusive"


def test_two_unfair_tries_do_not_add_up_to_a_fair_one(tmp_path):
    tries = [{"name": "untangle", "rounds": 1}, {"name": "untangle", "adaptive": False}]
    assert verdict(tmp_path, tries, defenses=[NOISE], max_length=8).verdict == "inconclusive"


def test_a_starved_attack_does_not_pass_the_gate_by_leaking_a_little(tmp_path):
    found = audited(tmp_path, [{"name": "untangle", "max_seconds": 1e-6}], records=RECORDS[:2])
    assert found.verdicts[0].leak == "text"
    assert found.attacks[0].exact < 99
    with pytest.raises(GateTripped, match="too small a budget"):
        Gate.parse(["exact=99"], False).apply(found)


def test_a_proof_that_the_truth_contradicts_is_inconclusive(tmp_path):
    folder, other = capture(tmp_path / "run", defenses=["clip"]), capture(tmp_path / "other", RECORDS[1:2])
    shutil.copy(other.truth("a", 1), folder.truth("a", 1))
    (only,) = attacked(folder).verdicts
    assert only.verdict == "inconclusive"
    assert "the truth does not hold it" in only.reasons[0]
