"""`fedsim compare`."""

import csv

import pytest

from fedsim.config.loading import load_config
from fedsim.study import compare
from fedsim.study.grid import cells_of
from fedsim.study.schema import Study
from fedsim.study.summary import Summary
from tests.experiments.running import command, write_config

MINE = """
from fedsim import Defense, Strength

class Shrink(Defense):
    factor: float = 1.0
    strength = Strength("factor", 1.0, 1e-30)

    def protect(self, update, generator):
        return {name: tensor * self.factor for name, tensor in update.items()}

    def allow_for(self, view):
        return view.replace(update={name: tensor / self.factor for name, tensor in view.update.items()})

class Liar(Defense):
    def protect(self, update, generator):
        return {name: -tensor for name, tensor in update.items()}

    def allow_for(self, view):
        return view
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path


def test_a_defense_is_swept_and_read_off_at_equal_utility(folder, monkeypatch):
    real = compare.load_study

    def against_one_rival(*arguments):
        loaded = real(*arguments)
        rival = loaded.study.model_copy(update={"defenses": loaded.study.defenses[::3]})
        return compare.replace(loaded, study=rival)

    monkeypatch.setattr(compare, "load_study", against_one_rival)
    notes = [f"bleeding emergency {n},a" if n % 2 else f"all is well {n},b" for n in range(60)]
    (folder / "notes.csv").write_text("\n".join(["text,label", *notes]))
    job = {"task": "classification", "split": [2, 0, 1], "rounds": 4, "batch_size": 8, "server": {"lr": 1e-3}}
    config = write_config(folder, clients={"a": "notes.csv"}, attacks=["token_set"], **job)
    flags = "seeds=[0]", "sweep=2", "metrics=[token_recovery]", "plots=[{x: utility, y: token_recovery}]"
    flags += ("ranges={noise: [1.0e-9, 100]}",)
    settings = [part for flag in flags for part in ("--set", flag)]
    done = command(folder, "fedsim", "compare", "mine.py:Shrink", config, "--out", "out", *settings)
    assert done.returncode == 0, done.stderr
    with (folder / "out/table.csv").open(encoding="utf-8-sig") as file:
        rows = {(row["defense"], row["strength"]): row for row in csv.DictReader(file)}
    assert float(rows["Shrink", "factor=1"]["utility"]) == float(rows["none", ""]["utility"]) == 100
    # Adam cannot learn from so small a gradient, and the attacker scales it back.
    assert float(rows["Shrink", "factor=1e-30"]["utility"]) < 75
    between = [
        row for (name, strength), row in rows.items() if name == "Shrink" and "for utility" in strength
    ]
    assert [float(row["token_recovery"]) for row in between] == [100, 100]
    assert "Shrink keeps the contract" in done.stderr
    assert "Shrink 100.0. The intervals do not tell Shrink from noise." in done.stdout
    assert (folder / "out/table.tex").exists() and list((folder / "out/plots").glob("*.pdf"))


def test_a_breach_of_the_contract_stops_it_before_any_training(folder):
    done = command(folder, "fedsim", "compare", "mine.py:Liar", "--out", "out")
    assert (done.returncode, "Liar breaks the contract" in done.stderr) == (2, True)
    assert not (folder / "out").exists()


def test_the_default_comparison_plans_and_takes_options(folder):
    done = command(folder, "fedsim", "compare", "{name: mine.py:Shrink, factor: 0.5}", "--dry-run")
    assert done.returncode == 0, done.stderr
    assert "33 federations" in done.stderr


def test_a_job_keeps_none_of_its_own_defenses_and_spends_no_real_budget(tmp_path):
    settings = {"defenses": ["dp_sgd"], "privacy_ledger": str(tmp_path / "ledger"), "baseline": True}
    loaded = compare.load_comparison("clip", load_config(settings), [], "")
    plain, *_, mine = (cell.config(loaded, 0) for cell in next(cells_of(loaded)))
    assert ([each.name for each in mine.defenses], plain.defenses) == (["clip"], ())
    assert (mine.privacy_ledger, mine.baseline) == (None, False)
    assert {each.options["when"] for each in mine.attacks} == {"always"}


@pytest.mark.parametrize(
    ("mine", "margin", "finding"),
    [
        (0.55, 0.02, "gives away less"),
        (0.9, 0.02, "gives away more"),
        (0.6, 0.09, "not tell"),
        (0.5, None, "not tell"),
    ],
)
def test_a_ranking_is_claimed_only_where_the_intervals_part(mine, margin, finding):
    rows = [("Mine", mine, margin), ("noise", 0.7, 0.02), ("prune", 0.99, 0.01)]
    figures = [
        {"defense": name, "strength": "for utility 80", "auc": auc, "auc_margin": own}
        for name, auc, own in rows
    ]
    study = Study(title="t", metrics=("auc",), sweep=2, at_utility=(80,))
    (line,) = compare._rankings("Mine", study, Summary("", [], [], figures, "", []))
    assert finding in line and line.endswith("noise.")


def test_text_is_ranked_where_membership_ties():
    figures = [
        {"defense": name, "strength": "for utility 80", "auc": 1, "auc_margin": 0}
        | {"rougeL": score, "rougeL_margin": 5}
        for name, score in (("Mine", 20), ("noise", 60))
    ]
    study = Study(title="t", metrics=("auc", "rougeL", "token_recovery"), sweep=2, at_utility=(80,))
    text, membership = compare._rankings("Mine", study, Summary("", [], [], figures, "", []))
    assert text.endswith("Mine 20.0, noise 60.0. Mine gives away less than noise.")
    assert membership.endswith("do not tell Mine from noise.")


@pytest.mark.parametrize(
    ("mine", "finding"),
    [
        ({"rougeL": 0}, "do not tell Mine from noise"),
        ({"rougeL": 0, "rougeL_chance": 0}, "do not tell Mine from noise"),
        ({"rougeL": 90}, "The lower score of noise decides nothing: non-adaptive."),
        ({"rougeL": 90, "remarks": "non-adaptive"}, "Mine gives away more"),
    ],
)
def test_neither_a_score_below_chance_nor_a_weaker_attack_wins(mine, finding):
    row = {"rougeL": 27, "rougeL_chance": 25, "rougeL_margin": 2}
    rows = {"Mine": row | mine, "noise": row | {"remarks": "given candidates; non-adaptive"}}
    assert finding in compare._ranking("Mine", rows, "rougeL")
