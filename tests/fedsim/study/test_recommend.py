"""`fedsim recommend`, with real training and attacks on a ladder of its own."""

import csv

import pytest

from fedsim.config.loading import load_config
from fedsim.study.recommend import command as recommending
from fedsim.study.recommend.ladder import Rung, ladder_for
from tests.experiments.running import command, results, write_config

PLUG_IN = """
from fedsim import Defense, Strength

class Shrink(Defense):
    factor: float = 0.5
    strength = Strength("factor", 0.1, 0.001)

    def protect(self, update, generator):
        return {name: self.factor * tensor for name, tensor in update.items()}
"""
JOB = {
    "clients": {"a": "builtin:medical"},
    "server": {"strategy": "fedavg"},
    "training": {"optimizer": "adamw", "lr": 1e-3, "steps": 4},
    "batch_size": 16,
    "max_length": 16,
    "attacks": ["token_set"],
}
CLIP = Rung(defenses=["clip"])
NOISE = Rung(defenses=["noise"], option="sigma", values=[1e-6, 10.0])


def recommended(tmp_path, monkeypatch, rungs, *flags):
    monkeypatch.setattr("fedsim.study.rates.MOST_RATES", len(rungs[0].values) or 1)
    monkeypatch.setattr(recommending, "ladder_for", lambda config: rungs)
    done = command(tmp_path, "fedsim", "recommend", write_config(tmp_path, **JOB), "--out", "out", *flags)
    assert done.returncode == 0, done.stderr
    with (tmp_path / "out/table.csv").open(encoding="utf-8-sig") as file:
        return done, list(csv.DictReader(file))


def test_it_recommends_what_passes_twice_and_resumes_without_training(tmp_path, monkeypatch):
    done, table = recommended(tmp_path, monkeypatch, [NOISE])
    assert "very roughly" in done.stderr
    assert [(row["strength"], row["verdict"]) for row in table if row["strength"]] == [
        ("sigma=10", "no leak found"),
        ("sigma=1e-06", "leaks"),
    ]
    assert table[0]["remarks"] == "recommended; on a fresh seed: no leak found"
    config = load_config(tmp_path / "out/recommended.yaml")
    assert (config.defenses[0].options, config.training.lr) == ({"sigma": 10}, float(table[0]["lr"]))
    seeds = [results(run)["config"]["seed"] for run in (tmp_path / "out/runs").iterdir()]
    assert sorted(seeds)[-2:] == [0, 1]
    assert (tmp_path / "out/plots/pareto.svg").exists()
    monkeypatch.setattr("fedsim.workflow.job.Job.run", lambda *_, **__: pytest.fail("it trained again"))
    assert recommended(tmp_path, monkeypatch, [NOISE], "--resume")[1] == table


def test_where_everything_leaks_it_recommends_nothing(tmp_path, monkeypatch):
    done, table = recommended(tmp_path, monkeypatch, [CLIP])
    assert {row["verdict"] for row in table} == {"leaks"}
    assert "nothing to recommend" in done.stdout
    assert not (tmp_path / "out/recommended.yaml").exists()


def test_the_ladder_sweeps_the_configs_plug_ins_and_keeps_its_tuning_and_masking(tmp_path):
    (tmp_path / "mine.py").write_text(PLUG_IN)
    own, *shipped = ladder_for(
        load_config({"defenses": ["lora", f"{tmp_path}/mine.py:Shrink", "secure_aggregation"]})
    )
    assert (own.name, own.values[0], own.values[-1]) == ("lora + Shrink + secure_aggregation", 0.1, 0.001)
    assert [rung.name for rung in shipped] == [
        f"lora + {name} + secure_aggregation" for name in ("dp_sgd", "noise", "prune")
    ]
