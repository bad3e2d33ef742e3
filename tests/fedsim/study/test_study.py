"""Studies of one's own: their grid, resuming, intervals and tables."""

import csv
import shutil
import subprocess

import pytest
import yaml

from fedsim import InputError, RunError, Strength
from fedsim.store.results import Results, Utility
from fedsim.study import running
from fedsim.study.grid import strength_at
from fedsim.study.intervals import estimate
from fedsim.study.loading import load_study
from fedsim.study.summary import Finished
from fedsim.study.tables import as_csv, as_latex, as_markdown
from fedsim.workflow.reporting import report_on
from tests.experiments.running import require, results, table
from tests.grid import DEFAULTS

HOSTILE = ["<script>", "=cmd()", r"\input{x}", "a|b_c%", "[x](y)", "\x1b[2J"]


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
        assert "&lt;script&gt;" in (html := (folder / "report.html").read_text())
        assert (truth[:12] in html) == holds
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


def test_cells_stay_text_in_latex(tmp_path):
    require(shutil.which("pdflatex"), "pdflatex")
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
