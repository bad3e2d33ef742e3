"""Runs that end badly: loudly, and with nothing left behind."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.experiments.running import SCRIPTS, command, results, write_config

MODS = """
import time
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
        return training.replace(gradient=lambda *_: 1 / 0)

def hangs(message, context, call_next):
    Path(__file__).with_name("hanging").touch()
    time.sleep(300)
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


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_in_mid_round_leaves_no_process(tmp_path, sent, code):
    (tmp_path / "mods.py").write_text(MODS)
    config = write_config(tmp_path, clients={"a": "builtin:medical"}, defenses=["mods.py:hangs"])
    with subprocess.Popen(
        [SCRIPTS / "fedsim", "run", config, "--out", "run"], cwd=tmp_path, start_new_session=True
    ) as job:
        try:
            wait_until((tmp_path / "hanging").exists, 200)
            started = psutil.Process(job.pid).children(recursive=True)
        finally:
            # To the whole group, as a terminal sends Ctrl-C.
            os.killpg(job.pid, sent)
        assert job.wait(60) == code
    assert len(started) > 3
    wait_until(lambda: not any(map(is_alive, started)), 0 if sent == signal.SIGINT else 30)
    assert results(tmp_path / "run")["status"] == ("interrupted" if sent == signal.SIGINT else "running")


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
    assert (done.returncode, done.stderr.count("\n"), message in done.stderr) == (2, 1, True), done.stderr
    assert not list(tmp_path.iterdir())
