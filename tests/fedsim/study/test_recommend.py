"""`fedsim recommend`, with real training and attacks on a ladder of its own."""

import csv

import pytest

from fedsim.config.loading import load_config
from fedsim.store.results import Results, Utility
from fedsim.study.recommend import command as recommending
from fedsim.study.recommend.baseline import Baseline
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
PUBLIC = """
from fedsim import Defense
from fedsim.data.encoding import Encoded
from fedsim.training.batches import Batch

class Public(Defense):
    def configure(self, training, client):
        texts = ["all is well", "bleeding emergency"]
        records = [Encoded(ids, [n], []) for n, ids in enumerate(client.model.tokenizer()(texts).input_ids)]
        gradient = lambda model, *_: Batch.of(records, model).loss(model).backward()
        return training.replace(gradient=gradient, frozen=["*embeddings*"])

    def protect(self, update, generator):
        return update

    def allow_for(self, view):
        return view
"""
JOB = {
    "clients": {"a": "notes.csv"},
    "task": "classification",
    "split": [2, 1, 1],
    "server": {"strategy": "fedavg"},
    "training": {"optimizer": "adamw", "lr": 1e-3, "steps": 12},
    "batch_size": 8,
    "max_length": 16,
    "attacks": ["token_set"],
}
NOISE = Rung(defenses=[{"name": "noise", "sigma": 10.0}])


def recommended(tmp_path, monkeypatch, rungs, *flags, **changes):
    """One note in five is urgent."""
    notes = [
        f"bleeding emergency {n},urgent" if n % 5 == 0 else f"all is well {n},routine" for n in range(200)
    ]
    (tmp_path / "notes.csv").write_text("\n".join(["text,label", *notes]))
    monkeypatch.setattr("fedsim.study.rates.MOST_RATES", 1)
    monkeypatch.setattr(recommending, "ladder_for", lambda config: rungs)
    config = write_config(tmp_path, **{**JOB, **changes})
    done = command(tmp_path, "fedsim", "recommend", config, "--out", "out", *flags)
    assert done.returncode == 0, done.stderr
    with (tmp_path / "out/table.csv").open(encoding="utf-8-sig") as file:
        return done, {row["defense"]: row for row in csv.DictReader(file)}


def test_it_recommends_what_learns_and_passes_twice_and_resumes_without_training(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(PUBLIC)
    rungs = [Rung(defenses=[f"{tmp_path}/mine.py:Public"])]
    done, table = recommended(tmp_path, monkeypatch, rungs)
    assert "very roughly" in done.stderr
    assert [(row["verdict"], row["remarks"]) for row in table.values()] == [
        ("no leak found", "recommended; on a fresh seed: no leak found"),
        ("leaks", ""),
    ]
    assert float(table["Public"]["utility"]) > float(table["Public"]["trivial_baseline"]) > 70
    config = load_config(tmp_path / "out/recommended.yaml")
    assert (config.defenses[0].name[-6:], config.training.lr) == ("Public", float(table["Public"]["lr"]))
    assert config.private_seed == "random"
    seeds = [results(run)["config"]["seed"] for run in (tmp_path / "out/runs").iterdir()]
    assert sorted(seeds)[-2:] == [0, 1]
    assert (tmp_path / "out/plots/pareto.svg").exists()
    monkeypatch.setattr("fedsim.workflow.job.Job.run", lambda *_, **__: pytest.fail("it trained again"))
    assert recommended(tmp_path, monkeypatch, rungs, "--resume")[1] == table


def test_a_model_that_learnt_nothing_is_not_recommended_and_a_job_that_did_not_is_named_first(
    tmp_path, monkeypatch
):
    _, table = recommended(tmp_path, monkeypatch, [NOISE], training={"lr": 1e-7, "steps": 12})
    assert table["noise"]["verdict"] == "no leak found"
    assert all(
        "does not beat the trivial baseline" in row["remarks"] and row["macro_f1"] for row in table.values()
    )
    answer = results(tmp_path / "out")["study"]["answer"]
    assert answer.startswith("The job as configured does not beat the trivial baseline")
    assert "nothing to recommend" in answer
    assert not (tmp_path / "out/recommended.yaml").exists()


@pytest.mark.parametrize(
    ("score", "trivial", "chance", "untrained", "beats"),
    [
        pytest.param(100, 93.3, 87.6, 6.7, True, id="all urgent notes found"),
        pytest.param(93.3, 93.3, 93.3, 6.7, False, id="the majority class"),
        pytest.param(53.3, 50.9, 50, 49, False, id="lucky guesses"),
        pytest.param(79, 51, 50, 80, False, id="a checkpoint that training made worse"),
        pytest.param(1.2, 0, None, 0.8, False, id="a random head for NER"),
        pytest.param(30, 0, None, 0.8, True, id="some entities found"),
    ],
)
def test_what_beats_the_baseline(score, trivial, chance, untrained, beats):
    def on_both(value):
        return None if value is None else {"dev": value, "test": value}

    found = Results(
        utility={**on_both(score), "trivial": on_both(trivial), "chance": on_both(chance)},
        clients=[{"name": "a", "records": {"dev": 30, "test": 30}}],
    )
    assert Baseline(Utility(**on_both(untrained))).is_beaten_by(found) == beats


def test_the_ladder_sweeps_the_configs_plug_ins_and_keeps_its_tuning_and_masking(tmp_path):
    (tmp_path / "mine.py").write_text(PLUG_IN)
    own, *shipped = ladder_for(
        load_config({"defenses": ["lora", f"{tmp_path}/mine.py:Shrink", "secure_aggregation"]})
    )
    assert (own.name, own.values[0], own.values[-1]) == ("lora + Shrink + secure_aggregation", 0.1, 0.001)
    assert [rung.name for rung in shipped] == [
        f"lora + {name} + secure_aggregation" for name in ("dp_sgd", "noise", "prune")
    ]
