"""The private seed, and what an epsilon says of itself."""

import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from fedsim import InputError
from fedsim.config.loading import load_config
from fedsim.planning.origin import require_same_config
from fedsim.store.folder import RunFolder
from fedsim.store.results import Results
from fedsim.workflow.job import Job
from fedsim.workflow.reporting import report_on
from tests.experiments.plain import flat
from tests.experiments.running import observations, results
from tests.grid import DEFAULTS, InProcess, run_job
from tests.helpers import ROOT

UNSEEDED = {key: value for key, value in DEFAULTS.items() if key != "private_seed"}
NOISES = {
    "gaussian": [{"name": "noise", "sigma": 1}],
    "laplace": [{"name": "noise", "sigma": 1, "distribution": "laplace"}],
    "dp": [{"name": "dp_sgd", "noise_multiplier": 10}],
}


def correlation(first, second):
    return abs(float(torch.corrcoef(torch.stack([flat(first), flat(second)]))[0, 1]))


def test_by_default_no_two_runs_draw_the_same_noise(tmp_path):
    clients = {name: {"path": "builtin:medical", "defenses": stack} for name, stack in NOISES.items()}
    config = load_config({**UNSEEDED, "clients": clients, "defenses": ["lora"], "split": [1, 0, 0]})
    for name in "ab":
        assert not Job(config, InProcess()).run(tmp_path / name).private_seed_fixed
    first, second = (observations(tmp_path / name) for name in "ab")
    assert all(correlation(first[name].reply(), second[name].reply()) < 0.05 for name in NOISES)
    assert load_config(tmp_path / "a/config.yaml").private_seed == "random"


def test_by_default_no_two_runs_draw_the_same_central_noise(tmp_path):
    job = {
        "server": {"strategy": "fedavg", "central_dp": {"noise_multiplier": 10}},
        "defenses": ["lora", "flwr.clientapp.mod:fixedclipping_mod"],
        "split": [1, 0, 0],
    }
    for name in "ab":
        Job(load_config({**UNSEEDED, **job}), InProcess()).run(tmp_path / name)
    assert correlation(*(load_file(tmp_path / name / "model/merged.safetensors") for name in "ab")) < 0.05


def test_no_example_fixes_the_seed():
    assert {load_config(file).private_seed for file in ROOT.glob("examples/configs/*.yaml")} == {"random"}


@pytest.mark.parametrize(
    ("settings", "covered"),
    [
        ({"private_seed": "random"}, "for one record, over this run alone"),
        (
            {"private_seed": 7, "privacy_ledger": "ledger"},
            "for one record, over all runs on its ledger, assuming that the fixed private seed stays secret",
        ),
    ],
)
def test_epsilon_and_the_verdict_say_what_they_cover(tmp_path, monkeypatch, capsys, settings, covered):
    monkeypatch.chdir(tmp_path)
    job = {"clients": {"a": "builtin:medical"}, "defenses": ["lora", "dp_sgd"], "split": [1, 0, 0]}
    found = run_job(tmp_path / "run", **job, **settings, attacks=["token_set"], control=False, batch_size=16)
    shown, is_fixed = capsys.readouterr().out, settings["private_seed"] != "random"
    assert f"at delta 1e-05, {covered};" in shown
    assert f"<td>{covered}</td>" in (tmp_path / "run/report.html").read_text()
    privacy = found["clients"][0]["privacy"]
    assert (privacy["unit"], privacy["scope"]) == ("record", "ledger" if is_fixed else "run")
    (verdict_line,) = (line for line in shown.splitlines() if line.startswith("Verdict"))
    assert (
        ("seed is secret" in verdict_line)
        == ("seed is secret" in found["verdicts"][0]["reasons"][-1])
        == is_fixed
    )
    del privacy["scope"], found["format"]
    assert Results.model_validate(found).clients[0].privacy.scope == ("ledger" if is_fixed else "run")


def test_a_stored_run_with_the_former_default_seed_says_so_and_still_resumes(tmp_path):
    folder = RunFolder(shutil.copytree(ROOT / "tests/stored/format-2", tmp_path / "run"))
    report_on(folder.path, redact=False)
    assert "seed is secret" in results(folder.path)["verdicts"][0]["reasons"][-1]
    settings = yaml.safe_load(folder.config.read_text())
    assert settings.pop("private_seed") == 0
    require_same_config(folder, load_config(settings))
    with pytest.raises(InputError, match="another private_seed"):
        require_same_config(folder, load_config({**settings, "private_seed": "random"}))
