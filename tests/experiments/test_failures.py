"""Runs that end badly: loudly, and with nothing sent."""

import pytest

from tests.experiments.running import command, results, write_config

MODS = """
from pathlib import Path
from fedsim import Defense

class Raises(Defense):
    def protect(self, update, generator):
        raise KeyError("on purpose")

class GivesNan(Defense):
    def protect(self, update, generator):
        return {name: tensor * float("nan") for name, tensor in update.items()}

class BreaksTraining(Defense):
    def configure(self, training, client):
        # Not in planning's trial step, which would refuse the run before it starts.
        is_running = Path("run/state/server.json").exists()
        return training.replace(gradient=lambda *_: 1 / 0) if is_running else training
"""


def test_a_client_or_mod_that_fails_fails_the_run_and_sends_nothing(tmp_path):
    (tmp_path / "mods.py").write_text(MODS)
    names = ("Raises", "GivesNan", "BreaksTraining")
    clients = {name.lower(): {"path": "builtin:medical", "defenses": [f"mods.py:{name}"]} for name in names}
    done = command(tmp_path, "fedsim", "run", write_config(tmp_path, clients=clients), "--out", "run")
    assert done.returncode == 1
    for words in (
        "'Raises' stopped it: KeyError",
        "'GivesNan' stopped it: it returned NaN",
        "ZeroDivisionError",
    ):
        assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert results(tmp_path / "run")["status"] == "failed"
    assert not list((tmp_path / "run/captures").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fedsim", "run", "--set", "round=3"], "Did you mean 'rounds'"),
        (["fedsim", "run", "absent.yaml"], "no config file"),
        (["fedsim", "attack", ".", "--attack", "dlg"], "holds no captures"),
        (["flower-simulation", "--app", "experiments.fedatack"], "Did you mean 'experiments.fedattack'"),
        (["flower-simulation", "--app", "experiments.fedattack", "--num-supernodes", "5"], "has 3 clients"),
        (["flower-simulation", "--app", "experiments.fedattack", "--backend-config", "{"], "not JSON"),
    ],
)
def test_bad_input_gets_one_message_and_exit_2(tmp_path, arguments, message):
    done = command(tmp_path, *arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert done.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())
