"""What a defense declares, so that the core need not know it by name."""

import pytest

from defenses.lora import Lora
from fedsim.attack.control import write_control
from fedsim.store.folder import RunFolder
from fedsim.store.truth import Truth
from tests.experiments.running import observations
from tests.grid import run_job


@pytest.mark.parametrize("undoable", [True, False])
def test_the_control_undoes_what_the_defenses_declare(tmp_path, monkeypatch, undoable):
    monkeypatch.setattr(Lora, "undoable", undoable)
    run_job(tmp_path, clients={"a": "builtin:medical"}, defenses=["lora", "local_steps", "dropout"])
    folder = RunFolder(tmp_path)
    Truth.load(folder.truth("a", 1)).model_copy(update={"undefended": None}).save(folder.truth("a", 1))
    write_control(folder, load_code=False, device="cpu")
    control = observations(folder.control.path)["a"]
    assert control.training.steps == 1
    assert control.training.dropout is None
    assert any("lora_A" in name for name in control.reply()) != undoable
