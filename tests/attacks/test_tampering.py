"""The attacks of a server that changes the model, through the federation's own apps, and the guard."""

import pytest
import torch

from attacks.pooler.features import recover_features
from benchmarks.tampering import feature_cosines, isolation
from defenses.guard import Guard
from fedsim import InputError, RunError
from fedsim.attack.observation import CaptureFolder
from fedsim.base.files import read_tensors
from fedsim.store.folder import RunFolder
from tests.grid import run_job, serve
from tests.helpers import RECORDS, attack, capture, observe

JOB = {"task": "classification", "split": [1, 0, 0], "max_length": 12, "control": False}
SHORT = {"steps": 60, "init_draws": 4, "move_candidates": 0, "knowledge": ["labels", "lengths"]}


def seen(folder):
    return CaptureFolder(folder.captures).observations()


@pytest.mark.parametrize("size", [1, 4])
def test_pooler_recovers_each_records_features(tmp_path, monkeypatch, size):
    folder = serve(
        tmp_path, monkeypatch, **JOB, batch_size=size, attacks=[{"name": "pooler", **SHORT}], rounds=2
    )
    assert min(cosine for each in seen(folder) for cosine in feature_cosines(folder, each)) > 0.95
    assert read_tensors(folder.model / "model.safetensors")["bert.pooler.dense.weight"].shape == (128, 128)


def test_pooler_sees_only_the_defended_reply(tmp_path, monkeypatch):
    noise = {"name": "noise", "sigma": 10}
    folder = serve(
        tmp_path, monkeypatch, **JOB, defenses=[noise], attacks=[{"name": "pooler", "units": 1000, **SHORT}]
    )
    assert max(feature_cosines(folder, seen(folder)[0])) < 0.5


def test_pooler_is_labelled_and_rebuilds_text(tmp_path, capsys):
    found = run_job(
        tmp_path / "run", **JOB, batch_size=1, attacks=[{"name": "pooler", "units": 2000, **SHORT}]
    )
    assert all(row["tampered"] and row["rouge1"] > row["chance"]["rouge1"] for row in found["attacks"])
    assert "outside the honest-but-curious setting" in found["verdicts"][0]["reasons"][0]
    assert "not honest-but-curious" in " ".join(capsys.readouterr().out.split())


def test_an_honest_pooler_gives_one_records_features_or_the_span_of_several(tmp_path):
    one, three = capture(tmp_path / "one"), capture(tmp_path / "three", RECORDS[:3])
    assert feature_cosines(one, observe(one)) == pytest.approx([1], abs=1e-5)
    assert recover_features(observe(three).weights(), observe(three).update(), 3).kind == "span"
    row = attack(three, "pooler", units=0, **{**SHORT, "steps": 2})
    assert row["status"] == "ok"
    assert row["tampered"] is False


def test_fishing_isolates_one_record_of_eight_in_most_trials(tmp_path):
    job = {
        **JOB,
        "batch_size": 8,
        "rounds": 5,
        "capture": {"rounds": [1, 2, 3, 4, 5]},
        "attacks": ["fishing"],
    }
    found, folder = run_job(tmp_path / "run", **job), RunFolder(tmp_path / "run")
    assert sum(isolation(folder, each) >= 0.99 for each in seen(folder)) > 5
    assert sum(row["best_rougeL"] == 100 for row in found["attacks"]) > 5
    assert all(
        row["tampered"] and len(row["texts"]) <= 1 for row in found["attacks"] if row["status"] == "ok"
    )


@pytest.mark.parametrize(
    ("name", "message"), [("pooler", "changed the architecture"), ("fishing", "head is implausible")]
)
def test_the_guard_refuses_and_nothing_is_sent(tmp_path, name, message):
    with pytest.raises(RunError, match=f"'guard' stopped it: .*{message}"):
        run_job(
            tmp_path / "run",
            **JOB,
            defenses=["guard"],
            attacks=[{"name": name, **({"lm_weight": 0} if name == "pooler" else {})}],
        )
    assert not list((tmp_path / "run/captures").glob("*.safetensors"))


def test_the_guard_lets_honest_training_pass(tmp_path):
    assert run_job(tmp_path / "run", **JOB, defenses=["guard", "lora"], rounds=2)["status"] == "complete"
    with pytest.raises(ValueError, match="all zeros"):
        Guard().admit({"classifier.weight": torch.tensor([[0.0], [1.0]])}, {"classifier.weight": (2, 1)})


def test_tampering_that_cannot_work_is_refused_before_the_run(tmp_path):
    with pytest.raises(InputError, match="'fishing' cannot run, because no pooler"):
        run_job(tmp_path / "run", attacks=["fishing"])
