"""Studies: every shipped one at its smallest scale, and a defense of one's own from its file to a paper."""

import json

import pytest

from attacks._engine.matching import GradientMatching
from fedsim.attack.loading import load_attack
from fedsim.study import running
from fedsim.study.grid import cells_of
from fedsim.study.loading import SCALES, load_study, shipped_studies
from tests.experiments.running import command, results, table
from tests.grid import DEFAULTS
from tests.helpers import ROOT

MINE = """
from fedsim import Defense, Strength

class Half_Mine(Defense):
    share: float = 0.5
    strength = Strength("share", 0.5, 0.01)

    def protect(self, update, generator):
        return {name: tensor * self.share for name, tensor in update.items()}
"""


def test_a_defense_of_ones_own_goes_from_its_file_to_a_latex_table_and_a_pdf_plot(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    flags = ["--scale", "smoke", "--set", "defenses=[mine.py:Half_Mine]", "--out", "study"]
    done = command(tmp_path, "fedsim", "study", "defenses", *flags)
    assert done.returncode == 0, done.stderr
    assert done.stderr.index("6 federations") < done.stderr.index("training")
    assert list(dict.fromkeys(row["defense"] for row in table(tmp_path / "study")))[::5] == [
        "none",
        "Half_Mine",
    ]
    assert r"Half\_Mine & share=0.071 & untangle" in (tmp_path / "study/table.tex").read_text()
    assert (tmp_path / "study/plots/rougeL-by-utility.pdf").read_bytes().startswith(b"%PDF")
    assert "Pareto front" in (tmp_path / "study/plots/rougeL-by-utility.svg").read_text()


@pytest.mark.parametrize("name", sorted(set(shipped_studies()) - {"defenses"}))
def test_a_shipped_study_runs(tmp_path, in_process, name):
    running.run_study(load_study(name, "smoke"), tmp_path)
    rows = table(tmp_path)
    assert results(tmp_path)["status"] == "complete"
    assert list(tmp_path.glob("plots/*.pdf"))
    if name == "bounds":
        assert all(float(row["attack"]) > float(row["bound"]) for row in rows if row["attack"])
        return
    assert any(
        row["attack"] == "untangle" and any(row[key] for key in row if key.endswith("_chance"))
        for row in rows
    )
    published = any(row[key] for row in rows for key in row if key.endswith("_published"))
    assert published == (name not in ("optimal-defenses", "fedavg"))
    assert "The text of 3 of the clients is synthetic." in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("scale", SCALES)
def test_every_scale_of_every_study_is_valid(scale):
    studies = [load_study(name, scale) for name in shipped_studies() if name != "bounds"]
    configs = [cell.config(study, 0) for study in studies for point in cells_of(study) for cell in point]
    for config in configs:
        assert {"Untangle", "Confirm"} & {type(load_attack(entry)).__name__ for entry in config.attacks}


@pytest.mark.parametrize("name", ["claims-matching", "claims-untangle", "defenses", "optimal-defenses"])
def test_a_study_behind_a_verdict_has_three_seeds_ten_batches_and_full_budgets(name):
    loaded = load_study(name, "cpu")
    assert len(loaded.study.seeds) >= 3
    for config in (cell.config(loaded, 0) for point in cells_of(loaded) for cell in point):
        clients = config.server.clients_per_round or len(config.clients)
        assert len(loaded.study.seeds) * len(config.capture.rounds) * clients >= 10
        for attack in map(load_attack, config.attacks):
            budget = attack.published_budget() if isinstance(attack, GradientMatching) else {}
            assert attack.max_seconds is None
            assert all(getattr(attack, option) in (None, full) for option, full in budget.items())


def test_each_published_figure_has_its_setting_at_the_paper_scale():
    loaded = load_study("claims-matching", "paper")
    configs = {cell.labels["setting"]: cell.config(loaded, 0) for (cell,) in cells_of(loaded)}
    for row in loaded.study.published.rows:
        config = configs[row["setting"]]
        assert row.get("attack", "lamp") in [entry.name for entry in config.attacks]
        assert row.get("client", "legal") in config.clients
        assert row.keys() - {"setting", "attack", "client"} <= set(loaded.study.metrics)
    assert configs["LoRA"].server.lr > configs["en NER 8"].server.lr == 0


@pytest.mark.parametrize("file", sorted(ROOT.glob("benchmarks/*.yaml")), ids=lambda file: file.stem)
def test_a_benchmarks_study_is_valid(file):
    loaded = load_study(str(file), "cpu")
    for cell in (cell for point in cells_of(loaded) for cell in point):
        assert [load_attack(entry) for entry in cell.config(loaded, 0).attacks]


def test_the_paper_scale_says_its_cost_first_runs_on_ray_and_resumes_elsewhere(tmp_path, warm_forks):
    (tmp_path / "mine.py").write_text(MINE)
    small = {
        "model": DEFAULTS["model"],
        "seeds": [0],
        "axes.setting": {"one": {}},
        "max_length": 12,
        "rounds": 1,
        "capture.rounds": [1],
        "attacks": ["token_set"],
        "defenses": ["mine.py:Half_Mine"],
    }
    flags = [part for key, value in small.items() for part in ("--set", f"{key}={json.dumps(value)}")]
    start = ["fedsim", "study", "claims-untangle", "--scale", "paper", "--out", "study", "--resume", *flags]
    done = command(tmp_path, *start, "--set", "ray.attack_workers=2", real=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.index("of disk.") < done.stderr.index("attacks as 3 Ray tasks")
    first = table(tmp_path / "study")
    assert [(row["defense"], row["batches"]) for row in first] == [("none", "3"), ("Half_Mine", "3")]
    again = command(tmp_path, *start, "--set", "ray.attack_workers=3")
    assert again.returncode == 0, again.stderr
    assert ("training" in again.stderr, table(tmp_path / "study")) == (False, first)
