"""A helper process in a session of its own, which ends with its parent, as do its descendants.

Flower, Ray and their memory live there, so Ctrl-C cannot hang in their threads and the caller's
environment stays as it was. Requests go in on stdin, and answers come back through a pipe.
"""

import contextlib
import importlib
import json
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from fedsim.base.errors import RunError, describe_failure
from fedsim.runtime.process_tree import end_session

# Ray puts its sockets some 70 characters below the scratch folder, and a socket's path holds at most 103.
_LONGEST_TEMP_PATH = 16
_LOG_LINES_SHOWN = 15


class Child:
    """Runs `serve(parent, scratch, **order)` of `module`."""

    def __init__(
        self, module: str, order: Mapping[str, object], environment: Mapping[str, str], verbose: bool = False
    ) -> None:
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp"
        self.order, self._scratch = order, Path(tempfile.mkdtemp(prefix="fedsim-", dir=parent))
        self._log = self._scratch / "child.log"
        reading, writing = os.pipe()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    __name__,
                    module,
                    json.dumps(order),
                    self._scratch,
                    str(writing),
                ],
                env={**environment, "FLWR_HOME": str(self._scratch / "flwr")},
                stdin=subprocess.PIPE,
                stdout=None if verbose else log,
                stderr=None if verbose else log,
                pass_fds=[writing],
                start_new_session=True,
            )
        os.close(writing)
        self._answers: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=_read_lines, args=[os.fdopen(reading), self._answers], daemon=True).start()

    def ask(self, request: object, tick: Callable[[], None] = lambda: None) -> Iterator[Any]:
        """Yields what the child reports until it is done. Raises RunError if it fails or dies."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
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
        end_session(self._process.pid)
        with contextlib.suppress(BrokenPipeError), self._process:
            shutil.rmtree(self._scratch, ignore_errors=True)


def describe_exit(who: str, code: int, log: Path) -> str:
    if code < 0:
        return f"{who} was killed by signal {-code}, perhaps for lack of memory."
    lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
    return "\n".join([f"{who} exited with {code}.", *lines])


def _read_lines(stream: IO[str], into: "queue.Queue[Any]") -> None:
    with stream:
        for line in stream:
            if line.endswith("\n"):
                into.put(json.loads(line))


class Parent:
    """The child's connection to its parent."""

    def __init__(self, pipe: int, scratch: Path) -> None:
        os.set_inheritable(pipe, False)
        self._pipe, self._scratch = os.fdopen(pipe, "w"), scratch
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
        print(json.dumps(answer), file=self._pipe, flush=True)

    def _listen(self) -> None:
        _read_lines(os.fdopen(os.dup(sys.stdin.fileno())), self._requests)
        # stdin is closed, so the parent was killed.
        end_session(os.getpid())
        shutil.rmtree(self._scratch, ignore_errors=True)
        os._exit(1)


def _main(module: str, order: str, scratch: str, pipe: str) -> None:
    parent = Parent(int(pipe), Path(scratch))
    try:
        importlib.import_module(module).serve(parent, Path(scratch), **json.loads(order))
    except Exception as error:
        parent.fail(error)
    # Flower's server thread is no daemon, and would keep a failed run alive.
    os._exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
