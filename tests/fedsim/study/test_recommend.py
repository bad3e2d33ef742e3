"""`fedsim recommend`, with real training and attacks."""

import csv
from types import SimpleNamespace

import pytest

from defenses.dp_sgd.accounting import noise_for_epsilon
from fedsim.config.loading import load_config
from fedsim.scoring.ceiling import ceiling
from fedsim.store.results import Results, Utility
from fedsim.study.recommend import command as recommending
from fedsim.study.recommend.baseline import Baseline
from fedsim.study.recommend.candidates import Candidate, shipped_candidates
from fedsim.study.recommend.choice import best_of
from tests.experiments.running import command, results, write_config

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
HEAD, DP_SGD = shipped_candidates()


def recommended(tmp_path, monkeypatch, candidates, *flags, **changes):
    """One note in five is urgent."""
    notes = [
        f"bleeding emergency {n},urgent" if n % 5 == 0 else f"all is well {n},routine" for n in range(200)
    ]
    (tmp_path / "notes.csv").write_text("\n".join(["text,label", *notes]))
    monkeypatch.setattr("fedsim.study.recommend.choice.PLOTTED_LIMITS", (2.0,))
    monkeypatch.setattr(recommending, "shipped_candidates", lambda: candidates)
    config = write_config(tmp_path, **{**JOB, **changes})
    done = command(tmp_path, "fedsim", "recommend", config, "--out", "out", *flags)
    assert done.returncode == 0, done.stderr
    with (tmp_path / "out/table.csv").open(encoding="utf-8-sig") as file:
        return done, {row["defense"]: row for row in csv.DictReader(file)}


def test_it_recommends_a_proved_setting_at_the_limit_and_resumes_without_training(tmp_path, monkeypatch):
    unfit = Candidate(defenses=["optimal_noise", "dp_sgd"])
    done, table = recommended(tmp_path, monkeypatch, [HEAD, unfit], risk_limit=25)
    assert [(name, row["verdict"], row["remarks"]) for name, row in table.items()] == [
        ("private_head", "within limit", "recommended"),
        ("none (as configured)", "leaks", ""),
    ]
    head = table["private_head"]
    assert 24.9 < float(head["ceiling"]) <= 25
    assert float(head["utility"]) > float(head["trivial_baseline"]) > 70
    assert "optimal_noise + dp_sgd is left out" in done.stderr
    study = results(tmp_path / "out")["study"]
    lines = study["answer"].splitlines()
    assert [line.partition(":")[0] for line in lines[:3]] == ["Use", "Cost", "Risk"]
    assert "outside the guarantee" in lines[-1]
    assert set(lines) <= set(done.stdout.splitlines())
    assert study["plots"][0]["series"][0]["x"] == [2, 25]
    assert {"limit.svg", "pareto.svg"} <= {file.name for file in (tmp_path / "out/plots").iterdir()}
    config = load_config(tmp_path / "out/recommended.yaml")
    assert [entry.name for entry in (*config.defenses, *config.attacks)] == ["private_head", "token_set"]
    assert (config.defenses[0].options["target_epsilon"], config.risk_limit) == (pytest.approx(7.9, 0.01), 25)
    assert (config.private_seed, config.control) == ("random", True)
    monkeypatch.setattr("fedsim.workflow.job.Job.run", lambda *_, **__: pytest.fail("it trained again"))
    assert recommended(tmp_path, monkeypatch, [HEAD, unfit], "--resume", risk_limit=25)[1] == table


def test_without_a_proof_a_setting_must_pass_twice_and_is_called_unproved(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(PUBLIC)
    done, table = recommended(tmp_path, monkeypatch, [], defenses=[f"{tmp_path}/mine.py:Public"])
    assert [(row["verdict"], row["remarks"]) for row in table.values()] == [
        ("no leak found", "recommended; on a fresh seed: no leak found; not proved")
    ]
    assert "Risk: nothing is proved" in done.stdout
    assert load_config(tmp_path / "out/recommended.yaml").defenses[0].name.endswith(":Public")


def test_a_model_that_learnt_nothing_is_not_recommended(tmp_path, monkeypatch):
    idle = {"training": {"lr": 1e-7}, "defenses": [{"name": "dp_sgd", "target_epsilon": 1}]}
    _, table = recommended(tmp_path, monkeypatch, [], **idle)
    assert [(row["verdict"], row["remarks"]) for row in table.values()] == [
        ("within limit", "does not beat the trivial baseline")
    ]
    answer = results(tmp_path / "out")["study"]["answer"]
    assert answer.startswith("The job as configured does not beat the trivial baseline")
    assert "nothing to recommend" in answer
    assert not (tmp_path / "out/recommended.yaml").exists()


def test_a_proof_that_learns_beats_any_utility_without_one():
    def trial(verdict, dev_utility, learns=True):
        return SimpleNamespace(verdict=verdict, dev_utility=dev_utility, learns=learns)

    unproved, idle = trial("no leak found", 90), trial("within limit", 95, learns=False)
    others = [trial("leaks", 99), trial("inconclusive", 98), idle, unproved]
    best = trial("within limit", 70)
    assert best_of([*others, trial("within limit", 60), best]) is best
    assert best_of(others) is unproved


@pytest.mark.parametrize(
    ("people", "limit", "batch_size", "rounds"), [(250, 10, 42, 12), (8000, 2, 1024, 16)]
)
def test_dp_sgd_gets_large_batches_within_the_limit_and_keeps_the_masking(people, limit, batch_size, rounds):
    cell = DP_SGD.cell(load_config({"defenses": ["prune", "secure_aggregation"]}), people, limit)
    assert cell.labels["defense"].endswith("dp_sgd + secure_aggregation")
    assert (dict(cell.overrides)["batch_size"], dict(cell.overrides)["rounds"]) == (batch_size, rounds)
    options, rate = cell.defenses[-2].options, batch_size / people
    noise = noise_for_epsilon(options["target_epsilon"], 1e-5, rate, rounds, options["accountant"])
    assert 0.5 * limit < ceiling([(noise, rate, rounds)]) <= limit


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
