"""A helper process in a session of its own, which ends with its parent, as do its descendants.

Flower, Ray and their memory live there, so Ctrl-C cannot hang in their threads and the caller's
environment stays as it was. Its stdin is a socket, which carries requests and answers.
"""

import contextlib
import importlib
import json
import os
import queue
import shutil
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from fedsim.base.errors import RunError, describe_failure
from fedsim.runtime import fork_server
from fedsim.runtime.environment import make_scratch
from fedsim.runtime.process_tree import end_session

_LOG_LINES_SHOWN = 15


class Child:
    """Runs `serve(parent, scratch, **order)` of `module`, in a fork of the fork server unless `afresh`."""

    def __init__(
        self,
        module: str,
        order: Mapping[str, object],
        environment: Mapping[str, str],
        verbose: bool = False,
        afresh: bool = False,
    ) -> None:
        self.order, self._scratch, self._forked = order, make_scratch(), not afresh
        self._owns_fork_server = self._forked and not fork_server.is_running()
        self._log = self._scratch / "child.log"
        python = [sys.executable, "-P"] if afresh else fork_server.start(self)
        self._socket, theirs = socket.socketpair()
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*python, "-m", __name__, module, json.dumps(order), self._scratch, json.dumps(python)],
                env={**environment, "FLWR_HOME": str(self._scratch / "flwr")},
                stdin=theirs.fileno(),
                stdout=None if verbose else log,
                stderr=None if verbose else log,
                start_new_session=True,
            )
        self._answers: queue.Queue[Any] = queue.Queue()
        threading.Thread(
            target=_read_lines, args=[self._socket.makefile(), self._answers], daemon=True
        ).start()

    def ask(self, request: object, tick: Callable[[], None] = lambda: None) -> Iterator[Any]:
        """Yields what the child reports until it is done. Raises RunError if it fails or dies."""
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(json.dumps(request).encode() + b"\n")
        while True:
            ended = self._process.poll()
            try:
                answer = self._answers.get(timeout=0.25)
            except queue.Empty:
                if ended is not None:
                    raise RunError(describe_exit("The federation's process", ended, self._log)) from None
                tick()
                continue
            tick()
            if "report" not in answer:
                break
            yield answer["report"]
        if answer["error"]:
            raise RunError(answer["error"])

    def close(self) -> None:
        if self._forked:
            # The fork server ends the fork's session.
            self._process.terminate()
        else:
            end_session(self._process.pid)
        with self._socket, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._process.wait()
        fork_server.leave(self)
        if self._owns_fork_server:
            fork_server.stop()
        shutil.rmtree(self._scratch, ignore_errors=True)


def describe_exit(who: str, code: int, log: Path) -> str:
    if code < 0:
        return f"{who} was killed by signal {-code}, perhaps for lack of memory."
    lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
    return "\n".join([f"{who} exited with {code}.", *lines])


def _read_lines(stream: IO[str], into: "queue.Queue[Any]") -> None:
    with stream, contextlib.suppress(ConnectionError):
        for line in stream:
            if line.endswith("\n"):
                into.put(json.loads(line))


class Parent:
    """The child's connection to its parent. `python` is the command to start further processes with."""

    def __init__(self, scratch: Path, python: list[str]) -> None:
        self._socket, self._scratch, self.python = socket.socket(fileno=os.dup(0)), scratch, python
        with Path(os.devnull).open() as nothing:
            os.dup2(nothing.fileno(), 0)
        self._requests: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def serve(self, handle: Callable[[Any], None]) -> None:
        """Never returns: the parent ends this process."""
        while True:
            request = self._requests.get()
            try:
                handle(request)
            except Exception as error:
                self.fail(error)
            else:
                self._send({"error": None})

    def report(self, value: object) -> None:
        self._send({"report": value})

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(OSError):
            traceback.print_exception(error)
        cause = error.__cause__ or error if type(error) is RuntimeError else error
        self._send({"error": describe_failure(cause) or type(cause).__name__})

    def _send(self, answer: dict[str, object]) -> None:
        self._socket.sendall(json.dumps(answer).encode() + b"\n")

    def _listen(self) -> None:
        _read_lines(self._socket.makefile(), self._requests)
        # The socket is closed, so the parent was killed.
        end_session(os.getpid())
        shutil.rmtree(self._scratch, ignore_errors=True)
        os._exit(1)


def _main(module: str, order: str, scratch: str, python: str) -> None:
    parent = Parent(Path(scratch), json.loads(python))
    try:
        importlib.import_module(module).serve(parent, Path(scratch), **json.loads(order))
    except Exception as error:
        parent.fail(error)
    # Flower's server thread is no daemon, and would keep a failed run alive.
    os._exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
