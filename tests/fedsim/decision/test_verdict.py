"""Verdicts and the gate, on real attacks."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from fedsim import InputError, Reconstruction
from fedsim.base.errors import GateTripped, RunError
from fedsim.config.schema import DEFAULT_ATTACKS
from fedsim.data.records import Record
from fedsim.data.synthetic import generate
from fedsim.decision.decide import decide
from fedsim.decision.facts import ClientFacts
from fedsim.decision.gate import Gate
from fedsim.decision.leaks import confirmed_p_value, mark_leaks
from fedsim.decision.policy import POLICY
from fedsim.decision.reasons import Cause
from fedsim.report.verdicts import describe_verdicts
from fedsim.scoring.roc import separation
from fedsim.store.results import Results
from fedsim.store.truth import Truth
from fedsim.workflow.audit import AttackSettings, attack_stored
from fedsim.workflow.reporting import report_on
from tests.experiments.running import command, results, write_config
from tests.grid import run_job
from tests.helpers import RECORDS, ROOT, capture, changed, entries, write_records

NOISE = {"name": "noise", "sigma": 1000}
ONE_ROUND = ClientFacts(rounds=[1])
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
        return {name: torch.normal(each, 1000, generator=generator) for name, each in update.items()}

    def allow_for(self, view):
        return view.with_noise(dict.fromkeys(view.update, 1000))
"""


def attacked(folder, attacks=BOTH, control=True):
    return attack_stored(folder.path, entries(attacks), AttackSettings(control=control), True)


def audited(path, attacks=BOTH, control=True, records=RECORDS[:1], **setting):
    # Under one seed in four, noise ranks the one true record of four first, which is inconclusive.
    return attacked(capture(path, records, seed=0, **setting), attacks, control)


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
    found.attacks[1] = changed(found.attacks[1], chance={"rougeL": 20})
    Gate.parse(["rougeL=80"], True).apply(found)
    with pytest.raises(GateTripped, match="rougeL is 100"):
        Gate.parse(["rougeL=80"], False).apply(found)


def test_a_finding_names_the_score_that_it_rests_on(bare):
    row = changed(bare.attacks[1], rougeL=5, best_rougeL=5, exact=0)
    (only,) = describe_verdicts([row])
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
    rows = mark_leaks([changed(bare.attacks[1], **nearly, knows_no_records=each) for each in (True, False)])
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
    assert [each.cause for each in decide(drowned.attacks[:2]).reasons] == [Cause.MEMBERSHIP_UNTESTED]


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
    texts = "hiv positive,drug overdose,chest pain,lung cancer,broken arm,high fever,heart attack,sore throat"
    texts += ",skin rash,kidney stone,hearing loss,eye infection"
    rows = (f"{text},{'ab'[place % 2]}\n" for place, text in enumerate(texts.split(",")))
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(rows))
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


def test_a_floor_above_the_ceiling_fails_the_run_and_a_later_attack(tmp_path):
    notes = write_records(tmp_path / "a.jsonl", generate("legal", "en").train[:120])
    defense = {"name": f"{ROOT}/tests/defenses/broken_dp.py:Quiet", "noise_multiplier": 10, "share": 0}
    job = {"clients": {"a": notes}, "split": [2, 1, 1], "batch_size": 60, "defenses": [defense]}
    only_confirm = {"attacks": ["confirm"], "observers": ["server"], "control": False}
    with pytest.raises(RunError, match=r"claim of client 'a' is false: it claims a ceiling of 1\.\d"):
        run_job(tmp_path / "run", **job, **only_confirm, gradient_canaries=False)
    found = results(tmp_path / "run")
    assert (found["status"], found["verdicts"][0]["verdict"]) == ("failed", "leaks")
    settings = AttackSettings(control=False, observers=["server"])
    with pytest.raises(RunError, match="shows a floor of"):
        attack_stored(tmp_path / "run", entries(["token_set"]), settings, True)


def test_a_record_without_a_word_is_judged_and_scored_again(tmp_path):
    found = audited(tmp_path, records=[Record("?!#$", "legal")])
    assert (found.verdicts[0].verdict, found.attacks[1].score("rougeL"), found.attacks[1].score("exact")) == (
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
    with pytest.raises(GateTripped, match="a stronger attack might"):
        Gate.parse(["nerr=5"], False).apply(found)


@pytest.mark.parametrize("budget", [{"rounds": 1}, {"max_seconds": 1e-6}], ids=str)
def test_too_small_a_budget_is_inconclusive(tmp_path, budget):
    found = audited(tmp_path, [{"name": "untangle", **budget}], defenses=[NOISE])
    (only,) = found.verdicts
    assert only.verdict == "inconclusive"
    assert "too small a budget" in " ".join(only.reasons)
    assert only.remedies
    with pytest.raises(GateTripped, match="inconclusive"):
        Gate.parse(["nerr=100"], False).apply(found)


def test_a_starved_attack_takes_nothing_from_a_fair_one(drowned):
    starved = changed(drowned.attacks[1], id="dlg", attack="dlg", decisive=False, cut_short=True)
    assert decide([*drowned.attacks, starved], facts=ONE_ROUND).answer == "no leak found"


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
        ({"defenses": ["biases_only"]}, "gave no result"),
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
    truth.model_copy(update={"chance_batches": [[truth.records[0].ids]], "others": truth.records}).save(
        folder.truth("a", 1)
    )
    assert attacked(folder, ["token_set"]).verdicts[0].leak == "tokens"


def test_the_clients_of_a_mean_count_its_records_once(tmp_path, capsys):
    run_job(
        tmp_path, defenses=["secure_aggregation"], attacks=["token_set"], task="classification", control=False
    )
    row = Results.load(tmp_path / "results.json").attacks[0]
    values = sum(each.of for each in row.evidence.exposed_spans.values())
    assert f" {values} of {values} identifiers exposed" in capsys.readouterr().out


STRONG = {
    "p_average": 0.4,
    "members": 100,
    "non_members": 100,
    "auc": 0.5,
    "auc_interval": (0.42, 0.58),
    "auc_at_most": 0.57,
}


def with_test(drowned, confirmed=0, simpler=0, **membership):
    """The attacks under noise, with a test of membership on 100 and 100 records."""
    tokens, text, test = drowned.attacks
    found = {
        "tpr_at_1pct_fpr": confirmed / 100,
        "baselines": {"cosine": {"auc": 0.5, "tpr_at_1pct_fpr": simpler / 100}},
    }
    counts = {"exposed_records": {"exposed": confirmed, "of": 100}, "p_value": 0.4, "few_records": False}
    return mark_leaks([tokens, text, changed(test, {**STRONG, **found, **membership}, **counts)])


def test_a_strong_test_of_membership_settles_only_what_nothing_else_contradicts(drowned):
    tokens, text, test = with_test(drowned)
    text = changed(text, weaknesses=["pruning"])
    assert decide([tokens, text, test], facts=ONE_ROUND).answer == "no leak found"
    assert (
        decide([tokens, text, test], replace(POLICY, tolerated_auc=0.55), ONE_ROUND).answer == "inconclusive"
    )
    assert decide([changed(tokens, leak="tokens"), text, test], facts=ONE_ROUND).reasons
    assert (
        decide(with_test(drowned, auc=0.1, auc_interval=(0.06, 0.16)), facts=ONE_ROUND).answer
        == "inconclusive"
    )


@pytest.mark.parametrize(
    ("counts", "answer"),
    [
        ({"confirmed": 3}, "no leak found"),
        ({"confirmed": 11}, "inconclusive"),
        ({"simpler": 11}, "inconclusive"),
    ],
    ids=str,
)
def test_a_count_far_above_chance_rules_out_no_leak_found_whatever_the_auc(drowned, counts, answer):
    (only,) = describe_verdicts(with_test(drowned, **counts), clients={"a": ONE_ROUND})
    assert only.verdict == answer


def test_no_record_is_said_to_be_read_where_none_came_back(bare):
    parts = changed(bare.attacks[1], exposed_records={"exposed": 0, "of": 2}, p_value=1e-6)
    findings = describe_verdicts([parts])[0].findings
    assert findings["text"].summary == "0 of 2 records came back whole or nearly so, but parts of them did."
    assert findings["membership"].summary == "The exposed words tell which records were used."


def test_untested_linking_gives_its_true_reason(bare, drowned):
    def reason(results):
        return describe_verdicts(results)[0].findings["linking"].summary

    assert "test of membership, and none was scored" in reason([changed(bare.attacks[0], true_records=164)])
    assert "30 records or more" in reason(drowned.attacks[2:])
    assert "for want of a lineup" in reason(with_test(drowned, confirmed=17))


def test_records_that_several_epochs_used_are_counted_once(tmp_path):
    found = audited(
        tmp_path,
        ["token_set"],
        records=RECORDS[:3],
        batch_size=2,
        steps=6,
        sampling="epochs",
        upload="weights",
    )
    words = found.verdicts[0].findings["words"]
    assert (words.records.of, words.by_type["name"].of, found.attacks[0].size.record_uses) == (3, 3, 9)
    assert "held 3 records" in (tmp_path / "report.html").read_text()


def test_a_row_of_results_json_gives_back_the_result_that_it_was_written_from(bare, drowned):
    results = [*bare.attacks, *drowned.attacks, *drowned.controls]
    rows = Results(attacks=results).as_data()["attacks"]
    assert Results(attacks=rows).attacks == results
    assert len({frozenset(row) for row in rows}) == 1


@pytest.mark.parametrize("metric", ["nerr=5", "rougeL=99", "exact=50", "token_recovery_sensitive=99"])
def test_a_client_that_leaks_does_not_pass_by_one_low_score(bare, metric):
    low = {"nerr": 0, "rougeL": 80, "exact": 0, "token_recovery_sensitive": 50}
    found = bare.model_copy(update={"attacks": [changed(each, **low) for each in bare.attacks]})
    assert (found.verdicts[0].verdict, found.verdicts[0].doubts) == ("leaks", [])
    with pytest.raises(GateTripped, match="a leaks"):
        Gate.parse([metric], False).apply(found)


def test_fail_on_leak_goes_by_the_verdict_alone(bare, drowned):
    Gate(on_leak=True).apply(drowned)
    undecided = drowned.model_copy(update={"verdicts": describe_verdicts(drowned.attacks[:2])})
    for found, why in ((bare, "a leaks"), (undecided, "inconclusive")):
        with pytest.raises(GateTripped, match=why):
            Gate(on_leak=True).apply(found)


@pytest.mark.parametrize(
    ("attacks", "flag", "added"),
    [
        (DEFAULT_ATTACKS, "auc=0.6", "confirm"),
        (["token_set"], "rougeL=50", "untangle"),
        (["confirm"], "token_recovery=50", "token_set"),
    ],
)
def test_a_gate_on_a_finished_run_runs_the_attack_that_it_needs(tmp_path, attacks, flag, added):
    path = write_records(tmp_path / "a.jsonl", RECORDS)
    config = write_config(tmp_path, clients={"a": path}, attacks=attacks, split=[1, 0, 0], batch_size=1)
    assert command(tmp_path, "fedsim", "run", config, "--out", "run", "--fail-on-leak").returncode == 3
    assert added not in [row["attack"] for row in results(tmp_path / "run")["attacks"]]
    done = command(tmp_path, "fedsim", "run", "--out", "run", "--resume", "--fail-above", flag)
    assert done.returncode == 3
    assert f"{added} on a, round 1: {flag.partition('=')[0]} is" in done.stderr


def test_a_config_that_cannot_pass_is_warned_of_and_the_log_quotes_no_record(tmp_path):
    rows = [
        {"text": f"Mira Holt moved in {year}", "label": [[int(year == 0), 9, "PER"]]} for year in range(9)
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
    empty = [changed(row, round=2, tokens=0, scored=False) for row in rows[:2]]
    assert [decide(each, facts=ONE_ROUND).answer for each in (rows, rows + empty)] == ["no leak found"] * 2
    assert decide(empty, facts=ONE_ROUND).answer == "inconclusive"


def test_two_unfair_tries_do_not_add_up_to_a_fair_one(tmp_path):
    tries = [{"name": "untangle", "rounds": 1}, {"name": "untangle", "adaptive": False}]
    assert verdict(tmp_path, tries, defenses=[NOISE], max_length=8).verdict == "inconclusive"


def test_a_starved_attack_does_not_pass_the_gate_by_leaking_a_little(tmp_path):
    found = audited(tmp_path, [{"name": "untangle", "max_seconds": 1e-6}], records=RECORDS[:2])
    assert found.verdicts[0].leak == "text"
    assert found.attacks[0].score("exact") < 99
    with pytest.raises(GateTripped, match="too small a budget"):
        Gate.parse(["exact=99"], False).apply(found)


def test_a_proof_that_the_truth_contradicts_is_inconclusive(tmp_path):
    folder, other = capture(tmp_path / "run", defenses=["clip"]), capture(tmp_path / "other", RECORDS[1:2])
    shutil.copy(other.truth("a", 1), folder.truth("a", 1))
    (only,) = attacked(folder).verdicts
    assert only.verdict == "inconclusive"
    assert "the truth does not hold it" in only.reasons[0]


def test_without_a_signal_the_count_of_confirmed_records_is_rarely_a_sign(drowned):
    test, rng, signs = with_test(drowned)[-1].membership, np.random.default_rng(0), 0
    for _ in range(2000):
        main, simpler = (separation(*rng.normal(size=(2, 100))) for _ in range(2))
        drawn = test.model_copy(update={**dict(main), "baselines": {"cosine": simpler}})
        signs += confirmed_p_value(drawn, POLICY) <= POLICY.sign_p
    assert 0 < signs <= 2000 * POLICY.sign_p
