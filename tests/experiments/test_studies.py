"""Studies: every shipped one at its smallest scale, and a defense of one's own from its file to a paper."""

import csv
import shutil
import subprocess

import pytest
import yaml

from fedsim import InputError, RunError, Strength
from fedsim.attack.loading import load_attack
from fedsim.store.results import Results, Utility
from fedsim.study import running
from fedsim.study.grid import cells_of, strength_at
from fedsim.study.intervals import estimate
from fedsim.study.loading import SCALES, load_study, shipped_studies
from fedsim.study.summary import Finished
from fedsim.study.tables import as_csv, as_latex, as_markdown
from fedsim.workflow.reporting import report_on
from tests.experiments.running import results, script
from tests.grid import DEFAULTS, InProcess

MINE = """
from fedsim import Defense, Strength

class Half_Mine(Defense):
    share: float = 0.5
    strength = Strength("share", 0.5, 0.01)

    def protect(self, update, generator):
        return {name: tensor * self.share for name, tensor in update.items()}
"""
HOSTILE = ["<script>", "=cmd()", r"\input{x}", "a|b_c%", "[x](y)", "\x1b[2J"]


@pytest.fixture
def in_process(monkeypatch):
    """The real apps without Ray, which the test of the command has."""
    trained = []

    class Counting(InProcess):
        def train(self, folder, config, watch):
            trained.append(folder.path.name)
            super().train(folder, config, watch)

    monkeypatch.setattr("fedsim.study.runs.Runtime", lambda keep_warm: Counting())
    return trained


def table(folder):
    return list(csv.DictReader((folder / "table.csv").read_text().splitlines()))


def test_a_defense_of_ones_own_goes_from_its_file_to_a_latex_table_and_a_pdf_plot(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    flags = ["--scale", "smoke", "--set", "defenses=[mine.py:Half_Mine]", "--out", "study"]
    done = script(tmp_path, "fedsim", "study", "defenses", *flags)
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
    assert (results(tmp_path)["status"], bool(list(tmp_path.glob("plots/*.pdf")))) == ("complete", True)
    if name == "bounds":
        assert all(float(row["attack"]) > float(row["bound"]) for row in rows if row["attack"])
        return
    assert any(
        row["attack"] == "untangle" and any(row[key] for key in row if key.endswith("_chance"))
        for row in rows
    )
    published = any(row[key] for row in rows for key in row if key.endswith("_published"))
    assert published == (name not in ("sensitive", "optimal-defenses", "fedavg"))
    assert "The text of 3 of the clients is synthetic." in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("scale", SCALES)
def test_every_scale_of_every_study_is_valid(scale):
    studies = [load_study(name, scale) for name in shipped_studies() if name != "bounds"]
    configs = [cell.config(study, 0) for study in studies for point in cells_of(study) for cell in point]
    assert all(
        "Untangle" in [type(load_attack(entry)).__name__ for entry in config.attacks] for config in configs
    )


def own_study(folder, **keys):
    config = {**DEFAULTS, "attacks": ["token_set"], "split": [1, 0, 0], "defenses": ["freeze_embeddings"]}
    (folder / "study.yaml").write_text(
        yaml.safe_dump({"title": "Mine", "config": config, **keys}, sort_keys=False)
    )
    return load_study(str(folder / "study.yaml"), "cpu")


def test_a_study_trains_once_for_all_attacks_and_resumes_after_a_failure(tmp_path, in_process):
    (tmp_path / "fickle.py").write_text(
        "from pathlib import Path\ndef mod(message, context, call_next):\n"
        "    Path(__file__).with_name('mended').stat()\n    return call_next(message, context)\n"
    )
    axes = {
        "mod": {HOSTILE[0]: {"defenses": []}, HOSTILE[1]: {"defenses": ["fickle.py:mod"]}},
        "attacks": {"two": {"attacks": ["token_set", "untangle"]}},
    }
    study = own_study(tmp_path, axes=axes, seeds=[0, 1], keep_captures=False, plots=[{"x": "mod"}])
    with pytest.raises(RunError, match="--resume"):
        running.run_study(study, tmp_path / "out")
    assert (len(in_process), results(tmp_path / "out")["status"], len(table(tmp_path / "out"))) == (
        4,
        "failed",
        2,
    )
    (tmp_path / "mended").touch()
    running.run_study(study, tmp_path / "out", resume=True)
    assert in_process[4:] == in_process[2:4]
    assert [(row["mod"], row["batches"]) for row in table(tmp_path / "out")][::2] == [
        ("<script>", "4"),
        ("'=cmd()", "4"),
    ]
    assert not list((tmp_path / "out").rglob("*.safetensors"))
    report_on(tmp_path / "out", redact=True)
    truth = results(tmp_path / "out")["attacks"][0]["records"][0]["truth"]
    for folder, holds in ((tmp_path / "out", True), (tmp_path / "out/redacted", False)):
        assert ("&lt;script&gt;" in (html := (folder / "report.html").read_text()), truth[:12] in html) == (
            True,
            holds,
        )
    with pytest.raises(InputError, match="another config"):
        running.run_study(
            own_study(tmp_path, config={**DEFAULTS, "rounds": 2}), tmp_path / "out", resume=True
        )


def test_the_search_settles_on_the_strongest_setting_that_keeps_the_utility(tmp_path, monkeypatch):
    def pretend(self, cell):
        sigma = cell.defenses[0].options["sigma"] if cell.defenses else 0
        self.finished.append(Finished(cell, [Results(utility=Utility(dev=90 if sigma < 2e-3 else 70))]))
        return self.finished[-1]

    monkeypatch.setattr(running._Grid, "run", pretend)
    progress = running._Grid(own_study(tmp_path, defenses=["noise"], sweep=6, keep_utility=0.8), None, None)
    progress.run_all()
    (chosen,) = (each.cell.defenses[0].options["sigma"] for each in progress.finished if each.chosen)
    assert 1.5e-3 < chosen < 2e-3


@pytest.mark.parametrize(
    ("name", "scale", "changes", "message"),
    [
        ("atacks", "cpu", [], "Did you mean 'attacks'"),
        ("attacks", "smok", [], "Did you mean 'smoke'"),
        ("attacks", "smoke", [("metrics", ["rouge"])], "no score 'rouge'"),
        ("attacks", "smoke", [("seds", [1])], "Did you mean 'seeds'"),
        ("attacks", "smoke", [("defenses", ["nois"])], "Did you mean 'noise'"),
        ("bounds", "smoke", [("settings.sweeps.widht", [1, 2])], "Did you mean 'width'"),
    ],
)
def test_a_bad_study_is_refused_before_anything_is_written(tmp_path, name, scale, changes, message):
    with pytest.raises(InputError, match=message):
        running.run_study(load_study(name, scale, changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_intervals_widen_where_seeds_disagree():
    assert estimate([[1, 2, 3, 4, 5]]) == pytest.approx((3, 1.963, 5), abs=1e-3)
    assert estimate([[1, 1, 1], [5, 5, 5]]).margin == pytest.approx(12.706 * 2, abs=0.01)
    assert (estimate([[7, None]]), estimate([[None]])) == ((7, None, 1), None)


def test_strengths_span_their_range():
    ends = [
        [strength_at(Strength("x", *limits), place) for place in (0, 0.5, 1)]
        for limits in ((0.5, 0.999), (1e-6, 1e-2), (64, 1))
    ]
    assert ends == [[0.5, 0.969, 0.999], [1e-6, 1e-4, 1e-2], [64, 8, 1]]


def test_cells_stay_text_in_csv_and_markdown():
    (read,) = csv.DictReader(as_csv([{text: text for text in HOSTILE} | {"n": -1.5}]).splitlines())
    assert list(read.values()) == [
        "<script>",
        "'=cmd()",
        r"\input{x}",
        "a|b_c%",
        "[x](y)",
        r"\x1b[2J",
        "-1.5",
    ]
    assert (
        as_markdown(HOSTILE, [], "").splitlines()[0]
        == r"| \<script\> | =cmd() | \\input{x} | a\|b_c% | [x\](y) | \\x1b[2J |"
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_cells_stay_text_in_latex(tmp_path):
    body = as_latex(HOSTILE, [HOSTILE[::-1], HOSTILE[4:] + HOSTILE[:4]], "± 100% – #1")
    (tmp_path / "paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}")
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_a_redacted_study_names_no_client_that_the_data_named(tmp_path, in_process):
    (tmp_path / "a.csv").write_text(
        "text,label,doctor\nthe food was cold,bad,Wetherby\na lovely evening,good,Quill\n"
    )
    config = {
        **DEFAULTS,
        "task": "classification",
        "attacks": ["token_set"],
        "defenses": ["secure_aggregation"],
    }
    config["clients"] = {"a": {"path": "a.csv", "partition": {"by": "doctor"}}}
    plots = [{"x": "client", "y": "token_recovery"}]
    running.run_study(
        own_study(tmp_path, config=config, split_by=["client"], metrics=["token_recovery"], plots=plots),
        tmp_path / "out",
    )
    report_on(tmp_path / "out", redact=True)
    assert "Wetherby" in (tmp_path / "out/results.json").read_text()
    assert not any("Wetherby" in path.read_text() for path in (tmp_path / "out/redacted").iterdir())
