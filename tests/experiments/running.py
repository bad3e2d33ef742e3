"""Running the console scripts as a user does."""

import contextlib
import csv
import io
import json
import os
import socket
import subprocess
import sys
import time
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from fedsim.attack.observation import CaptureFolder
from tests.grid import without_ray
from tests.helpers import TINY

SCRIPTS = Path(sys.executable).parent


def write_config(folder, **settings):
    defaults = {
        "model": TINY,
        "rounds": 1,
        "batch_size": 2,
        "max_length": 24,
        "dropout": False,
        "attacks": [],
        "private_seed": 0,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump({**defaults, **settings}, sort_keys=False))
    return folder / "config.yaml"


def command(folder, name, *arguments, real=False, env=None):
    """A console script's own `main`, in this process and in `folder`.

    It trains on the in-process grid, or with `real` on the runtime that the config names.
    """
    (entry,) = entry_points(group="console_scripts", name=name)
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        mock.patch.dict(os.environ, {"COLUMNS": "120", **(env or {})}),
        # pytest keeps its own handlers.
        mock.patch("signal.signal"),
        contextlib.nullcontext() if real else without_ray(),
        pytest.raises(SystemExit) as ended,
    ):
        entry.load()()
    return subprocess.CompletedProcess(arguments, ended.value.code, out.getvalue(), err.getvalue())


def script(folder, name, *arguments, prefix=(), env=None):
    return subprocess.run(
        [*prefix, str(SCRIPTS / name), *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "COLUMNS": "120", **(env or {})},
        capture_output=True,
        text=True,
        timeout=400,
    )


def run(folder, real=False, env=None, **settings):
    """The run folder of a job that must succeed."""
    done = command(
        folder, "fedsim", "run", write_config(folder, **settings), "--out", "run", real=real, env=env
    )
    assert done.returncode == 0, done.stderr
    return folder / "run"


def results(run_folder):
    return json.loads((run_folder / "results.json").read_text())


def table(folder):
    return list(csv.DictReader((folder / "table.csv").read_text().splitlines()))


def observations(run_folder, round_number=1):
    found = CaptureFolder(run_folder / "captures").observations()
    return {each.client: each for each in found if each.round == round_number}


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def command_line(process):
    """Empty for one that has ended."""
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_same_run(first, second, atol=0.0):
    """The same captures, final weights, privacy accounts, utility and scores."""

    def comparable(folder):
        found = results(folder)
        rows = [{**row, "seconds": 0, **({"confidence": 0} if atol else {})} for row in found["attacks"]]
        return found["status"], rows, found["utility"], found["clients"], found["rounds"], found["verdicts"]

    assert comparable(first) == comparable(second)
    files = [sorted(path.relative_to(run) for path in run.rglob("*.safetensors")) for run in (first, second)]
    assert files[0] == files[1]
    for file in files[0]:
        torch.testing.assert_close(
            load_file(first / file), load_file(second / file), rtol=100 * atol, atol=atol
        )


@contextlib.contextmanager
def started(folder, *arguments, env=None):
    """A command in the background. Its output goes to job.log."""
    with (folder / "job.log").open("w") as log:
        job = subprocess.Popen(
            [SCRIPTS / arguments[0], *map(str, arguments[1:])],
            cwd=folder,
            env={**os.environ, **(env or {})},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield job
    finally:
        if job.poll() is None:
            for process in [*psutil.Process(job.pid).children(recursive=True), psutil.Process(job.pid)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        job.wait()


def require(condition, what):
    """CI provides everything. Elsewhere, a test that needs more than pip installs is skipped."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
