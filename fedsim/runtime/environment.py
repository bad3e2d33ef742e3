"""The environment that keeps Flower and Ray on this machine."""

import os
import secrets
import sys
import tempfile
from pathlib import Path

from fedsim.base.errors import InputError
from fedsim.base.telemetry import NO_TELEMETRY
from fedsim.store.folder import RunFolder

RUN_FOLDER = "FEDSIM_RUN_FOLDER"
CONTROL_TOKEN = "FEDSIM_CONTROL_TOKEN"
# Ray puts its sockets some 70 characters below the scratch folder, and a socket's path holds at most 103.
_LONGEST_TEMP_PATH = 16


def make_scratch() -> Path:
    """A folder that only this user may enter, with a path that is short enough for sockets."""
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp"
    return Path(tempfile.mkdtemp(prefix="fedsim-", dir=parent))


def worker_settings() -> dict[str, str]:
    """What every process of a run needs, on whichever machine."""
    return {
        **NO_TELEMETRY,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "TOKENIZERS_PARALLELISM": "false",
    }


def private_ray_settings() -> dict[str, str]:
    """Ray reads these when it is imported."""
    return {
        # Despite its name, this makes Ray bind to loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Other users of the machine can reach loopback, and Ray runs any code that it is sent.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Workers that Ray starts ahead lack the run's environment, and so are never used.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        # The store is sized to be nearly full. By default Ray would then write messages to disk.
        "RAY_object_spilling_threshold": "1",
    }


def child_environment(ray_address: str | None) -> dict[str, str]:
    """An existing cluster is joined with the user's own Ray settings, its token among them."""
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    # Every model was fetched while the config was checked.
    offline = {"HF_HUB_OFFLINE": "1"}
    # In glibc, what one thread has freed is otherwise of no use to another, and replies change threads.
    one_heap = {"MALLOC_ARENA_MAX": "1"}
    return {
        **one_heap,
        **inherited,
        **worker_settings(),
        **offline,
        **({} if ray_address else private_ray_settings()),
    }


def active_run_folder() -> RunFolder:
    """The run that this server process belongs to."""
    if RUN_FOLDER not in os.environ:
        raise InputError("This app has no run to work on. Start it with `fedsim run` or `flower-simulation`.")
    return RunFolder(Path(os.environ[RUN_FOLDER]))
