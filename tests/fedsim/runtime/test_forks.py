"""A fork of the fork server acts as a new Python would."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from fedsim.config.loading import load_config
from fedsim.runtime import fork_server, launch
from tests.experiments.running import is_alive

REPORT = """
import json, os, sys
print(json.dumps([sys.argv[1:], os.getcwd(), os.environ["GREETING"], input(), "transformers" in sys.modules]))
sys.exit(7)
"""
DRAWS = """
import sys
assert "ray" not in sys.modules
import numpy, random, torch
print(torch.get_num_threads(), random.random(), numpy.random.random(), torch.rand(1).double().item())
# Large enough to run on several threads.
torch.ones(1000, 1000).sum()
"""
SLEEPER = """
import os, subprocess, time
print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, flush=True)
time.sleep(600)
"""


def start(python, folder, code, *arguments, **settings):
    (folder / "program.py").write_text(code)
    return subprocess.Popen(
        [*python, "program.py", *arguments],
        cwd=folder,
        env={**os.environ, **settings},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def check_report(python, folder, preloaded):
    program = start(python, folder, REPORT, "a b", "名", GREETING="héllo")
    assert json.loads(program.communicate("typed\n")[0]) == [
        ["a b", "名"],
        str(folder),
        "héllo",
        "typed",
        preloaded,
    ]
    assert program.returncode == 7


def test_a_fork_has_its_clients_arguments_folder_environment_streams_and_exit_code(tmp_path, warm_forks):
    check_report(warm_forks, tmp_path, preloaded=sys.platform == "linux")


def test_forks_draw_their_own_numbers_on_their_own_threads(tmp_path, warm_forks):
    programs = [start(warm_forks, tmp_path, DRAWS, OMP_NUM_THREADS=n).communicate()[0].split() for n in "12"]
    assert [each[0] for each in programs] == ["1", "2"]
    assert all(first != second for first, second in zip(*programs, strict=True))


@pytest.mark.parametrize("target", ["client", "fork"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_fork_its_session_and_its_client_end_together(tmp_path, warm_forks, target, number):
    with start(warm_forks, tmp_path, SLEEPER) as client:
        fork, its_child = (psutil.Process(int(pid)) for pid in client.stdout.readline().split())
        (client if target == "client" else fork).send_signal(number)
        # The pipe ends once all that hold it are gone.
        assert client.communicate(timeout=60)[0] == ""
    assert client.returncode == -(number if target == "fork" else signal.SIGKILL)
    if (target, number) != ("client", signal.SIGKILL):
        assert not is_alive(fork) and not is_alive(its_child)


def test_beside_a_gpu_each_process_starts_afresh_and_a_dead_server_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("class cuda:\n    device_count = lambda: 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fork_server, "_running", None)
    try:
        fork_server.start()
        first = fork_server._running
        first.process.kill()
        first.process.wait()
        check_report(fork_server.start(), tmp_path, preloaded=False)
        assert not first.scratch.exists()
    finally:
        fork_server.stop()


@pytest.fixture
def servers(monkeypatch):
    """Stands in for the class of fork servers, and counts them."""
    made = mock.Mock()
    made.return_value.process.poll.return_value, made.return_value.users = None, set()
    monkeypatch.setattr(fork_server, "_running", None)
    monkeypatch.setattr(fork_server, "_ForkServer", made)
    return made


@pytest.mark.parametrize(("keep_warm", "starts"), [(True, 1), (False, 3)])
def test_a_study_imports_once_even_for_a_large_model(tmp_path, monkeypatch, servers, keep_warm, starts):
    monkeypatch.setattr(launch.ServerPlan, "load", mock.Mock())
    monkeypatch.setattr(launch.Footprint, "load", lambda _: SimpleNamespace(model=1 << 30))
    monkeypatch.setattr(launch.Runtime, "_child_for", mock.MagicMock())
    with launch.Runtime(keep_warm=keep_warm) as runtime:
        for _ in range(3):
            runtime.train(launch.RunFolder(tmp_path), load_config({}), print)
    assert servers.call_count == servers.return_value.close.call_count == starts


def test_a_run_that_ends_leaves_the_server_to_one_that_goes_on(servers):
    fork_server.start("another run")
    fork_server.stop()
    assert fork_server.is_running()
    fork_server.leave("another run")
    fork_server.stop()
    assert not fork_server.is_running()
