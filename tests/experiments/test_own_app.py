"""The example apps, each with and without the lines that audit it."""

import contextlib
import importlib
import shutil
import sys
import tomllib
from unittest import mock

import pytest
import torch
from flwr.app import Context, RecordDict
from safetensors.torch import load_file

from fedsim.attack.observation import CaptureFolder
from fedsim.attack.whole_training import ServerSums
from fedsim.store.attendance import rounds_sent, truths_behind
from fedsim.store.folder import RunFolder
from fedsim.workflow.audit import AttackSettings, attack_stored
from tests.experiments.running import command
from tests.grid import InProcessGrid
from tests.helpers import ROOT, entries


def run_here(folder):
    """The app in `folder`/app, on the in-process grid."""
    app = tomllib.loads((folder / "app/pyproject.toml").read_text())["tool"]["flwr"]["app"]
    modules = [app["components"][kind].removesuffix(":app") for kind in ("serverapp", "clientapp")]
    with contextlib.chdir(folder), mock.patch.object(sys, "path", [str(folder / "app"), *sys.path]):
        try:
            server, client = (importlib.import_module(module).app for module in modules)
            server(InProcessGrid(2, client, app["config"]), Context(1, 1, {}, RecordDict(), app["config"]))
        finally:
            # The next copy of the app has the same names.
            for name in [name for name in sys.modules if name.startswith(modules[0].partition(".")[0])]:
                del sys.modules[name]


@pytest.mark.parametrize("example", ["message_api", "numpy_client"])
def test_an_app_is_audited_and_trains_to_the_same_weights(tmp_path, example):
    for name in ("audited", "plain"):
        app = shutil.copytree(ROOT / "examples" / example, tmp_path / name / "app")
        for file in app.rglob("*.py") if name == "plain" else ():
            lines = [line for line in file.read_text().splitlines() if not line.endswith("# fedsim")]
            assert not any("fedsim" in line or "strategies" in line for line in lines[1:])
            file.write_text("\n".join(lines))
        if (example, name) == ("message_api", "audited"):
            done = command(tmp_path / name, "flower-simulation", "--app", "app", real=True)
            assert done.returncode == 0, done.stderr
        else:
            run_here(tmp_path / name)
    weights = (load_file(tmp_path / name / "final_model.safetensors") for name in ("audited", "plain"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert not (tmp_path / "plain/audit").exists()
    found = attack_stored(
        tmp_path / "audited/audit", entries(["untangle"]), AttackSettings(observers=["server"]), False
    ).as_data()
    assert [each["verdict"] for each in found["verdicts"]] == ["leaks"] * 2
    for row in found["attacks"]:
        assert row["rougeL"] > row["chance"]["rougeL"] + 20
        assert (row["nerr"] is not None) == (example == "numpy_client")
    # One round is captured whole, and the sums and their truth cover both.
    folder = RunFolder(tmp_path / "audited/audit")
    assert list(rounds_sent(folder).values()) == [[1, 2]] * 2
    stretches = CaptureFolder(folder.captures, observer=ServerSums()).observations()
    assert [each.rounds for each in stretches] == [(1,), (1,), (2,), (2,)]
    ((truth,),) = truths_behind(folder, stretches[0].contributors, [1, 2], summed=True)
    assert len(truth.records) > found["attacks"][0]["true_records"]


def test_declared_noise_earns_no_guarantee_but_an_audit_with_its_control(tmp_path):
    app = shutil.copytree(ROOT / "examples/opacus", tmp_path / "app") / "pyproject.toml"
    app.write_text(
        app.read_text().replace("records = 100", "records = 24").replace("rounds = 2", "rounds = 1")
    )
    torch.manual_seed(0)
    run_here(tmp_path)
    found = attack_stored(
        tmp_path / "audit", entries(["confirm"]), AttackSettings(observers=["server"]), False
    )
    assert [each.verdict in ("no leak found", "inconclusive") for each in found.verdicts] == [True] * 2
    assert not any(client.guarantees or client.privacy for client in found.clients)
    for result in found.attacks:
        assert (result.update.defenses, result.outcome.weaknesses) == (["dp_sgd"], [])
        assert result.outcome.noise_share > 0.9
        assert result.control.auc > 0.5
