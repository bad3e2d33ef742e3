"""Runs that end badly: loudly, and with nothing sent."""

from importlib import metadata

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


QUOTING = """
import sys
from flwr.app import Error, Message
from fedsim import Defense, Refusal, RunError

SECRET = "Zelda " + "Quill"

class Rewrites(Defense):
    def rewrite(self, record, generator):
        raise ValueError(f"cannot handle {record.text}")

class Protects(Defense):
    def protect(self, update, generator):
        raise RunError(SECRET)

class Loses(Defense):
    def loss(self, loss, logits, labels):
        sys.exit(SECRET)

class Opens(Defense):
    def admit(self, weights, agreed):
        open(SECRET)

class Refuses(Defense):
    def admit(self, weights, agreed):
        raise Refusal("it is a holiday.")

def answers(message, context, call_next):
    return Message(Error(0, SECRET), reply_to=message)

def raises(message, context, call_next):
    raise KeyError(SECRET)
"""


def test_a_clients_error_message_stays_in_its_log(tmp_path):
    (tmp_path / "mods.py").write_text(QUOTING)
    (tmp_path / "a.csv").write_text(
        "text,label\nZelda Quill has asthma,a\nZelda Quill was sued for fraud,b\n"
    )
    names = ("Rewrites", "Protects", "Loses", "Opens", "Refuses", "answers", "raises")
    clients = {name.lower(): {"path": "a.csv", "defenses": [f"mods.py:{name}"]} for name in names}
    config = write_config(tmp_path, clients=clients, task="classification", split=[1, 0, 0])
    done, log = command(tmp_path, "fedsim", "run", config, "--out", "run"), tmp_path / "run/logs/clients.log"
    assert done.returncode == 1
    for words in (
        "'Rewrites' stopped it: ValueError at mods.py, line 10",
        "No such file",
        "holiday",
        str(log),
    ):
        assert words in done.stderr
    written = [(tmp_path / "run" / name).read_text() for name in ("report.html", "results.json")]
    assert not any("Quill" in text for text in (done.stdout, done.stderr, *written))
    entries = log.read_text().split(", training\n")[1:]
    assert len(entries) == 6
    assert all("Zelda Quill" in entry and "Traceback" in entry for entry in entries)
    assert log.stat().st_mode & 0o077 == 0


def test_the_trial_step_before_a_run_is_not_taken_on_private_text(tmp_path):
    (tmp_path / "mods.py").write_text(
        "from fedsim import Defense\n"
        "class Quotes(Defense):\n"
        "    def configure(self, training, client):\n"
        "        def gradient(model, batch, generator):\n"
        "            raise ValueError(client.model.tokenizer().batch_decode(batch.ids))\n"
        "        return training.replace(gradient=gradient)\n"
    )
    (tmp_path / "a.csv").write_text("text,label\nZelda has asthma,a\nZelda was sued for fraud,b\n")
    config = write_config(
        tmp_path, clients={"a": "a.csv"}, task="classification", defenses=["mods.py:Quotes"]
    )
    done = command(tmp_path, "fedsim", "run", config)
    assert done.returncode == 2
    assert "[CLS]" in done.stderr
    assert "zelda" not in done.stderr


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


def test_the_version_is_that_of_the_package(tmp_path):
    assert command(tmp_path, "fedsim", "--version").stdout == f"fedsim {metadata.version('fedsim')}\n"
