"""Running a federation in a process of its own.

That process and Ray's are gone before any attack starts, so their memory is free, Ctrl-C cannot hang in
Flower's threads, and the caller's environment stays as it was.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsim.errors import RunError
from fedsim.runtime.environment import federation_environment
from fedsim.runtime.process_tree import end_session
from fedsim.runtime.resources import BackendConfig
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress

DEFAULT_APP = "experiments.fedattack"
# Ray puts its sockets some 70 characters below this folder, and a socket's path holds at most 103.
_LONGEST_TEMP_PATH = 16
_LOG_LINES_SHOWN = 15


@dataclass(frozen=True)
class Launch:
    """The flags of `flower-simulation` that are not part of a config."""

    app: str = DEFAULT_APP
    supernodes: int | None = None
    backend: BackendConfig = field(default_factory=BackendConfig)
    verbose: bool = False


def read_progress(folder: RunFolder) -> Progress:
    return Progress.load(folder.progress) if folder.progress.exists() else Progress()


def run_federation(
    folder: RunFolder,
    launch: Launch,
    clients: int,
    backend: dict[str, Any],
    watch: Callable[[Progress], None],
) -> None:
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="fedsim-", dir=parent, ignore_cleanup_errors=True) as scratch:
        log = Path(scratch, "federation.log")
        order = {
            "app": launch.app,
            "clients": clients,
            "backend": backend,
            "scratch": scratch,
            "verbose": launch.verbose,
        }
        with log.open("wb") as log_file:
            output = None if launch.verbose else log_file
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedsim.runtime.simulation", json.dumps(order)],
                env=federation_environment(folder, Path(scratch)),
                # Nothing is written to it: its closing tells the process that we were killed.
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        with process:
            try:
                while process.returncode is None:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(0.25)
                    watch(read_progress(folder))
            finally:
                end_session(process.pid)
                for leftover in folder.path.rglob(".*.partial"):
                    leftover.unlink()
        if process.returncode:
            raise RunError(read_progress(folder).error or _describe_crash(process.returncode, log))


def _describe_crash(code: int, log: Path) -> str:
    cause = f"was killed by signal {-code}, perhaps for lack of memory" if code < 0 else f"exited with {code}"
    lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
    return "\n".join([f"The federation's process {cause}.", *lines])
