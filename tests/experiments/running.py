"""Running the console scripts as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from fedsim.attack.observation import CaptureFolder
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
    }
    (folder / "config.yaml").write_text(yaml.safe_dump({**defaults, **settings}, sort_keys=False))
    return folder / "config.yaml"


def command(folder, script, *arguments, prefix=(), env=None):
    return subprocess.run(
        [*prefix, str(SCRIPTS / script), *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "COLUMNS": "120", **(env or {})},
        capture_output=True,
        text=True,
        timeout=400,
    )


def run(folder, env=None, **settings):
    """The run folder of a job that must succeed."""
    done = command(folder, "fedsim", "run", write_config(folder, **settings), "--out", "run", env=env)
    assert done.returncode == 0, done.stderr
    return folder / "run"


def results(run_folder):
    return json.loads((run_folder / "results.json").read_text())


def observations(run_folder, round_number=1):
    found = CaptureFolder(run_folder / "captures").observations()
    return {each.client: each for each in found if each.round == round_number}
