"""Studies of one's own: their grid, resuming, intervals and tables."""

import csv
import math
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import yaml

from fedsim import InputError, RunError, Strength
from fedsim.config.schema import PluginEntry
from fedsim.report.plots import _error_bars, draw
from fedsim.store.evidence import MembershipEvidence
from fedsim.store.plots import Plot, Series
from fedsim.store.results import Results, Utility
from fedsim.study import running
from fedsim.study.grid import Cell, strength_at
from fedsim.study.intervals import estimate
from fedsim.study.lines import Finished, Line
from fedsim.study.loading import load_study
from fedsim.study.rates import best_rate
from fedsim.study.schema import Study
from fedsim.study.summary import summarise
from fedsim.study.tables import as_csv, as_latex, as_markdown
from fedsim.workflow.reporting import report_on
from tests.experiments.running import require, results, table
from tests.grid import DEFAULTS
from tests.helpers import attack, capture, changed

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


def pretended(monkeypatch, study, utility):
    """Goes through the study with `utility(config)` for each run. Returns its grid and the configs."""
    configs = []

    def pretend(self, cell, seed):
        configs.append(cell.config(study, seed))
        return Results(utility=Utility(dev=utility(configs[-1])))

    monkeypatch.setattr(running._Grid, "_results", pretend)
    progress = running._Grid(study, None, None)
    progress.run_all()
    return progress, configs


def sigma_of(config):
    return config.defenses[-1].options.get("sigma", 0)


@pytest.mark.parametrize(("attack_search", "attacked", "trained"), [(True, 14, 0), (False, 4, 6)])
def test_the_search_settles_on_the_strongest_setting_that_keeps_the_utility(
    tmp_path, monkeypatch, attack_search, attacked, trained
):
    keys = {"sweep": 6, "keep_utility": 0.8, "attack_search": attack_search, "seeds": [3, 4]}
    study = own_study(tmp_path, defenses=["noise"], **keys)
    progress, configs = pretended(monkeypatch, study, lambda config: 90 if sigma_of(config) < 2e-3 else 70)
    (chosen,) = (each for each in progress.finished if each.chosen)
    assert 1.5e-3 < chosen.cell.defenses[0].options["sigma"] < 2e-3
    assert (chosen.cell.audited, len(chosen.results)) == (True, 2)
    assert sum(bool(config.attacks) for config in configs) == attacked
    assert [config.seed for config in configs if not config.attacks] == [3] * trained


def test_a_defense_that_never_keeps_the_utility_is_attacked_at_its_weakest_try(tmp_path, monkeypatch):
    study = own_study(tmp_path, defenses=["noise"], sweep=3, keep_utility=0.8, attack_search=False)
    progress, configs = pretended(monkeypatch, study, lambda config: 10 if sigma_of(config) else 90)
    assert not any(each.chosen for each in progress.finished)
    assert configs[-1].attacks
    assert sigma_of(configs[-1]) == min(filter(None, map(sigma_of, configs)))


def test_a_strength_that_suits_only_the_first_seed_is_not_said_to_keep_the_utility(tmp_path, monkeypatch):
    keys = {"sweep": 2, "keep_utility": 0.8, "attack_search": False, "seeds": [0, 1]}
    study = own_study(tmp_path, defenses=["noise"], **keys)
    progress, _ = pretended(monkeypatch, study, lambda config: 30 if sigma_of(config) and config.seed else 90)
    assert (progress.finished[-1].chosen, progress.finished[-1].falls_short) == (False, True)


def test_a_rate_that_is_too_high_to_learn_at_is_not_kept_for_lack_of_a_lower_try():
    assert best_rate(1e-3, lambda lr: 90 if lr < 5e-4 else 33) == 3.3e-4


def test_each_defense_gets_its_own_learning_rate_from_the_one_on_the_command_line(tmp_path, monkeypatch):
    own_study(tmp_path, defenses=["lora", "clip"], tune_lr=True)
    study = load_study(str(tmp_path / "study.yaml"), "cpu", [("server.lr", 1e-3), ("attacks", ["untangle"])])
    best = {"freeze_embeddings": 1e-3, "lora": 9e-3, "clip": 3.3e-4}

    def utility(config):
        return 90 - abs(math.log(config.server.lr / best[config.defenses[-1].name]))

    progress, configs = pretended(monkeypatch, study, utility)
    assert {config.defenses[-1].name: config.server.lr for config in configs if config.attacks} == best
    assert [each.cell.labels["lr"] for each in progress.finished if each.cell.audited] == [
        "0.001",
        "0.009",
        "0.00033",
    ]


@pytest.fixture(scope="module")
def row(tmp_path_factory):
    return Results(attacks=[attack(capture(tmp_path_factory.mktemp("run")), "token_set")]).attacks[0]


def finished_with(row, place, by_seed):
    """`by_seed` has each seed's utility and token recovery."""
    runs = [
        Results(utility=Utility(value=utility, test=utility), attacks=[changed(row, token_recovery=score)])
        for utility, score in by_seed
    ]
    labels = {"defense": "noise", "strength": str(place)}
    return Finished(Cell(labels, [], (PluginEntry(name="noise"),), place=place), runs)


def test_defenses_are_compared_where_each_seeds_own_curve_passes_the_utility(row):
    curve = [
        finished_with(row, 1.0, [(40, 0), (50, 10), (85, 0)]),
        finished_with(row, 0.0, [(100, 100), (90, 90), (95, 0)]),
        finished_with(row, 0.5, [(60, 20), (85, 80), (90, 0)]),
    ]
    study = Study(
        title="Mine", metrics=["token_recovery"], sweep=3, at_utility=[80, 30, 95, 40], seeds=[0, 1, 2]
    )
    undefended = replace(finished_with(row, 0.0, [(100, 100)] * 3), cell=Cell({"defense": "none"}, []))
    *_, inside, missed, early, last = summarise(study, [undefended, *curve]).figures
    assert (inside["strength"], inside["token_recovery"]) == ("for utility 80", pytest.approx((60 + 70) / 2))
    assert "on 2 of 3 seeds" in inside["remarks"]
    assert (missed["token_recovery"], missed["remarks"]) == (None, "not reached by the sweep")
    assert early["token_recovery"] == pytest.approx((90 + 95 + 0) / 3)
    assert last["token_recovery"] == 0


def test_intervals_and_error_bars_stay_within_the_scale(row):
    study = Study(title="Mine", metrics=["token_recovery"], plots=[{"x": "defense", "y": "token_recovery"}])
    summary = summarise(study, [finished_with(row, 0.0, [(99, 100), (100, 20)])])
    (figures,), (plot,) = summary.figures, summary.plots
    assert [figures[f"token_recovery{ending}"] for ending in ("_low", "_high")] == [0, 100]
    assert "99.5, 93.1 to 100.0" in summary.rows[0]
    assert _error_bars(plot, plot.series[0]) == ([60], [40])


@pytest.mark.parametrize(("pools", "expected"), [(True, (0.9, 1)), (False, (0.75, 2))])
def test_rounds_that_pool_their_evidence_are_one_sample_of_membership(row, pools, expected):
    rounds = [
        changed(row, round=number, pooled_rounds=held * pools).model_copy(
            update={"evidence": MembershipEvidence.model_construct(auc=auc)}
        )
        for number, auc, held in ((2, 0.9, [1, 2]), (1, 0.6, [1]))
    ]
    line = Line({}, Finished(Cell({}, []), []), {0: rounds})
    assert line.score("auc")[::2] == expected


@pytest.mark.parametrize(
    ("name", "scale", "changes", "message"),
    [
        ("attacks", "cpu", [], "one of: bounds, claims-matching, claims-untangle, defenses"),
        ("claims-untangle", "smok", [], "Did you mean 'smoke'"),
        ("claims-untangle", "smoke", [("metrics", ["rouge"])], "no score 'rouge'"),
        ("claims-untangle", "smoke", [("seds", [1])], "Did you mean 'seeds'"),
        ("claims-untangle", "smoke", [("defenses", ["nois"])], "Did you mean 'noise'"),
        ("claims-untangle", "smoke", [("tune_lr", True)], "tune_lr needs dev records"),
        ("claims-untangle", "smoke", [("at_utility", [80])], "at_utility needs a `sweep`"),
        ("claims-untangle", "smoke", [("tune_lr", True), ("axes.lr", {1: {}})], "Give the axis another name"),
        ("defenses", "smoke", [("tune_lr", True), ("server.lr", 0)], "keeps fixed"),
        ("optimal-defenses", "cpu", [("at_utility", [0.8])], "greater than 1"),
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


@pytest.mark.parametrize("length", [5, 25, 38, 55])
def test_a_legend_of_long_labels_stays_on_the_page(length):
    series = [Series(label=f"{index}".ljust(length, "n"), x=[0, 1], y=[0, 1]) for index in range(8)]
    svg = draw(Plot(name="a", title="a", x_label="x", y_label="y", series=series), "svg").decode()
    starts = [float(x) for x in re.findall(r'<text [^>]*? x="(-?[\d.]+)"[^>]*>\dnnn', svg)]
    assert len(starts) == 8
    assert min(starts) > 0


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
