"""Which default attacks run, which are skipped, and what a time limit and Ctrl-C leave."""

import pytest

from attacks.untangle import Untangle
from fedsim import Reconstruction, RunError
from fedsim.base.errors import GateTripped
from fedsim.config.loading import load_config
from fedsim.config.schema import DEFAULT_ATTACKS
from fedsim.data.synthetic import generate
from fedsim.decision.gate import Gate
from fedsim.store.results import Results
from fedsim.workflow.audit import AttackSettings, attack_stored
from fedsim.workflow.clock import Clock
from fedsim.workflow.job import Job
from tests.fedsim.workflow.test_resuming import failing
from tests.grid import DEFAULTS, InProcess, run_job
from tests.helpers import entries, write_records

JOB = {
    "clients": {"a": "builtin:medical"},
    "attacks": DEFAULT_ATTACKS,
    "observers": ["server"],
    "batch_size": 1,
    "max_length": 12,
}


def rounds_of(rows, attack):
    return [row["round"] for row in rows if row["attack"] == attack]


def test_of_many_captures_a_costly_attack_gets_three_unless_it_is_named(tmp_path):
    found = run_job(tmp_path / "run", **JOB, rounds=5, capture={"rounds": "all"})
    assert rounds_of(found["attacks"], "token_set") == [1, 2, 3, 4, 5]
    assert rounds_of(found["attacks"], "untangle") == [1, 2, 5]
    assert rounds_of(found["skipped"], "untangle") == [3, 4]
    assert all(row["reason"] for row in found["skipped"])
    assert (found["status"], found["verdicts"][0]["leak"]) == ("complete", "text")
    assert Results.load(tmp_path / "run/results.json").as_data() == found
    named = attack_stored(tmp_path / "run", entries(["untangle"]), AttackSettings(), False).as_data()
    assert rounds_of(named["attacks"], "untangle") == [1, 2, 3, 4, 5]
    assert not rounds_of(named["skipped"], "untangle")


def test_an_update_too_large_to_read_gets_the_test_on_all_rounds_and_no_search(tmp_path):
    training = {"optimizer": "adamw", "lr": 1e-3, "epochs": 1}
    notes = write_records(tmp_path / "notes.jsonl", generate("legal", "en").train[:80])
    job = {**JOB, "clients": {"a": notes}, "split": [3, 1, 1], "batch_size": 24, "max_length": 24}
    found = run_job(tmp_path / "run", **job, rounds=2, upload="weights", training=training)
    (test,) = (row for row in found["attacks"] if row["attack"] == "confirm")
    assert (test["summed"], test["pooled_rounds"], test["leak"]) == (True, [1, 2], "membership")
    assert rounds_of(found["skipped"], "untangle") == [1]


def test_where_the_verdict_is_settled_an_attack_without_a_signal_stops_after_its_probe(tmp_path, monkeypatch):
    monkeypatch.setattr(Untangle, "reconstruct", lambda *_: Reconstruction(texts=["nothing of the kind"]))
    job = {**JOB, "batch_size": 4, "attacks": DEFAULT_ATTACKS[:2]}
    found = run_job(tmp_path / "run", **job, rounds=3, capture={"rounds": "all"})
    assert (found["verdicts"][0]["leak"], rounds_of(found["attacks"], "untangle")) == ("tokens", [2])
    skipped = [row for row in found["skipped"] if row["attack"] == "untangle"]
    assert [(row["round"], "read no text" in row["reason"]) for row in skipped] == [(1, True), (3, True)]


def test_an_open_verdict_gets_every_sampled_capture_attacked_and_tested(tmp_path):
    notes = write_records(tmp_path / "notes.jsonl", generate("legal", "en").train[:40])
    defenses = ["freeze_embeddings", {"name": "noise", "sigma": 1000}]
    job = {**JOB, "clients": {"a": notes}, "defenses": defenses, "control": False}
    rows = run_job(tmp_path / "run", **job, rounds=3, capture={"rounds": "all"})["attacks"]
    assert sorted(rounds_of(rows, "untangle")) == [1, 2, 3]
    assert rounds_of([row for row in rows if not row["summed"]], "confirm") == [1, 2, 3]


def test_a_passed_time_limit_skips_the_defaults_and_resuming_runs_them(tmp_path):
    config = load_config({**DEFAULTS, **JOB})
    late = Job(config, InProcess(), clock=Clock(limit=1e-3)).run(tmp_path / "run").as_data()
    assert (late["status"], late["attacks"], late["verdicts"][0]["verdict"]) == (
        "complete",
        [],
        "inconclusive",
    )
    assert {row["reason"] for row in late["skipped"]} == {"the time limit had passed."}
    assert run_job(tmp_path / "run", resume=True, **JOB)["verdicts"][0]["leak"] == "text"


def test_a_leak_is_printed_at_once_and_outlasts_ctrl_c(tmp_path, monkeypatch, capsys):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Untangle, "reconstruct", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_job(tmp_path / "run", **JOB)
    assert "Settled: a leaks." in capsys.readouterr().err
    left = Results.load(tmp_path / "run/results.json")
    assert (left.status, left.verdicts[0].verdict) == ("interrupted", "leaks")
    assert "leaks" in (tmp_path / "run/report.html").read_text()


def test_an_unfinished_training_is_not_cleared_and_its_test_does_not_outlast_resuming(tmp_path):
    notes = write_records(tmp_path / "notes.jsonl", generate("legal", "en").train[:40])
    defenses = ["freeze_embeddings", {"name": "noise", "sigma": 10}]
    job = {**JOB, "clients": {"a": notes}, "attacks": ["confirm"], "defenses": defenses, "rounds": 3}
    with pytest.raises(RunError, match="on purpose"):
        run_job(tmp_path / "run", failing("train", 2), **job, control=False)
    settings = AttackSettings(control=False, observers=["server"])
    (early,) = attack_stored(tmp_path / "run", entries(["confirm"]), settings, False).verdicts
    assert "did not finish" in early.doubts[0]
    rows = run_job(tmp_path / "run", resume=True, **job, control=False)["attacks"]
    assert [row["pooled_rounds"] for row in rows if row["summed"]] == [[1, 2, 3]]


def test_a_gate_does_not_pass_where_nothing_was_judged():
    with pytest.raises(GateTripped, match="no verdict"):
        Gate(on_leak=True).apply(Results())
