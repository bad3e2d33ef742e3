"""Starting and stopping this process's one fork server. Until it is ready, requests to it wait."""

import shutil
import socket
import subprocess
import sys

from fedsim.runtime import fork_client
from fedsim.runtime.environment import child_environment, make_scratch
from fedsim.runtime.process_tree import end_session


class _ForkServer:
    def __init__(self) -> None:
        self.scratch, self.users = make_scratch(), set[object]()
        address = str(self.scratch / "forks")
        self.python = [sys.executable, "-IS", fork_client.__file__, address]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedsim.runtime.forking", str(listener.fileno()), self.scratch],
                # Flower settles where it keeps logins when it is imported.
                env={**child_environment(None), "FLWR_HOME": str(self.scratch / "flwr")},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def close(self) -> None:
        end_session(self.process.pid)
        with self.process:
            shutil.rmtree(self.scratch, ignore_errors=True)


_running: _ForkServer | None = None


def start(user: object = None) -> list[str]:
    """Returns the command that stands in for `python`. A server that is running is used again.

    It is not stopped before `user` has left, who may belong to a run in another thread.
    """
    global _running
    if _running and not is_running():
        _running.close()
        _running = None
    _running = _running or _ForkServer()
    if user:
        _running.users.add(user)
    return _running.python


def is_running() -> bool:
    return _running is not None and _running.process.poll() is None


def leave(user: object) -> None:
    if _running:
        _running.users.discard(user)


def stop() -> None:
    global _running
    if _running and not _running.users:
        _running.close()
        _running = None
