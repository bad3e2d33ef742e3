"""The example apps, each with and without the lines that audit it."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from fedsim.workflow.audit import AttackSettings, attack_stored
from tests.experiments.running import script
from tests.helpers import ROOT, entries


@pytest.mark.parametrize("example", ["message_api", pytest.param("numpy_client", marks=pytest.mark.slow)])
def test_an_app_is_audited_and_trains_to_the_same_weights(tmp_path, example):
    for name in ("audited", "plain"):
        app = shutil.copytree(ROOT / "examples" / example, tmp_path / name / "app")
        for file in app.rglob("*.py") if name == "plain" else ():
            lines = [line for line in file.read_text().splitlines() if not line.endswith("# fedsim")]
            assert not any("fedsim" in line or "strategies" in line for line in lines[1:])
            file.write_text("\n".join(lines))
        done = script(tmp_path / name, "flower-simulation", "--app", "app")
        assert done.returncode == 0, done.stderr
    weights = (load_file(tmp_path / name / "final_model.safetensors") for name in ("audited", "plain"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert not (tmp_path / "plain/audit").exists()
    found = attack_stored(
        tmp_path / "audited/audit", entries(["untangle"]), AttackSettings(), False
    ).as_data()
    assert [each["verdict"] for each in found["verdicts"]] == ["leaks"] * 2
    for row in found["attacks"]:
        assert row["rougeL"] > row["chance"]["rougeL"] + 20
        assert (row["nerr"] is not None) == (example == "numpy_client")
