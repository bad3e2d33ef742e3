"""The environment that keeps Flower and Ray on this machine."""

import os
import secrets
import sys
from pathlib import Path

from fedsim import NO_TELEMETRY
from fedsim.errors import InputError
from fedsim.store.folder import RunFolder

_RUN_FOLDER = "FEDSIM_RUN_FOLDER"


def federation_environment(folder: RunFolder, scratch: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    return {
        **inherited,
        **NO_TELEMETRY,
        _RUN_FOLDER: str(folder.path),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "FLWR_HOME": str(scratch / "flwr"),
        # Despite its name, this makes Ray bind to loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Other users of the machine can reach loopback, and Ray runs any code that it is sent.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Every model was fetched while the config was checked.
        "HF_HUB_OFFLINE": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }


def active_run_folder() -> RunFolder:
    """The run that this server or client process belongs to."""
    if _RUN_FOLDER not in os.environ:
        raise InputError("This app has no run to work on. Start it with `fedsim run` or `flower-simulation`.")
    return RunFolder(Path(os.environ[_RUN_FOLDER]))
