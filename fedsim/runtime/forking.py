"""The fork server's own process. It imports the libraries once, and every other process of a run is its fork.

It never computes and never sees a record, so a fork inherits no threads at work and nothing private.
"""

import contextlib
import ctypes
import json
import multiprocessing
import os
import runpy
import shutil
import socket
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from fedsim.base.imports import MODEL_LIBRARIES, preload
from fedsim.runtime.process_tree import end_session

# Not Ray, which reads a run's token and address from the environment when it is imported.
SHARED_MODULES = (*MODEL_LIBRARIES, "fedsim.flower.client", "flwr.superlink.cli", "flwr.supernode.cli")
_POLL_SECONDS = 0.05
_M_MMAP_THRESHOLD = -3


class _Request(NamedTuple):
    arguments: list[str]
    folder: str
    environment: dict[str, str]


def _warm_up() -> int | None:
    """Returns torch's number of threads, or None where forks must start afresh."""
    # macOS's system libraries do not survive a fork, nor does CUDA once any import has started it.
    if sys.platform != "linux":
        return None
    preload("torch")
    import torch

    if torch.cuda.device_count():
        return None
    threads = torch.get_num_threads()
    # A fork would hang on OpenMP's threads, had an import started them.
    torch.set_num_threads(1)
    preload(*SHARED_MODULES)
    return threads


def _become(
    request: _Request, streams: Sequence[int], sockets: Sequence[socket.socket], threads: int | None
) -> None:
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for each in sockets:
        each.close()
    # A session of its own, so that all that it starts can be ended with it.
    os.setsid()
    os.chdir(request.folder)
    if threads is None:
        os.execve(sys.executable, [sys.executable, "-P", *request.arguments], request.environment)
    import numpy as np
    import torch

    threading.Thread(target=_end_with_server, daemon=True).start()
    sys.stdin = os.fdopen(0, closefd=False)
    os.environ.clear()
    os.environ.update(request.environment)
    sys.path[:] = dict.fromkeys(filter(None, [*os.getenv("PYTHONPATH", "").split(os.pathsep), *sys.path]))
    asked = os.getenv("OMP_NUM_THREADS", "")
    torch.set_num_threads(max(1, int(asked)) if asked.isdecimal() else threads)
    # glibc reads this only when a program starts.
    if threshold := os.getenv("MALLOC_MMAP_THRESHOLD_"):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, int(threshold))
    # Otherwise all forks would draw the same numbers.
    np.random.seed()
    torch.default_generator.seed()
    if request.arguments[0] == "-m":
        sys.argv = request.arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = request.arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


def _end_with_server() -> None:
    if server := multiprocessing.parent_process():
        server.join()
        end_session(os.getpid())
        os._exit(1)


class _Server:
    def __init__(self, listener: socket.socket) -> None:
        self.listener, self.threads = listener, _warm_up()
        self.forks: dict[socket.socket, BaseProcess] = {}

    def serve(self) -> None:
        """Until stdin is closed and the last fork has ended."""
        owner = [sys.stdin.fileno()]
        while owner or self.forks:
            ready = wait([*owner, self.listener, *self.forks], _POLL_SECONDS)
            owner = [handle for handle in owner if handle not in ready]
            if self.listener in ready:
                self._fork(self.listener.accept()[0])
            self._reap()

    def _fork(self, client: socket.socket) -> None:
        streams = socket.recv_fds(client, 1, 3)[1]
        try:
            with client.makefile() as lines:
                request = _Request(**json.loads(lines.readline()))
            client.sendall(b"\n")
        except (ConnectionError, json.JSONDecodeError):
            # The client was killed while it waited.
            client.close()
        else:
            arguments = request, streams, [self.listener, client, *self.forks], self.threads
            self.forks[client] = multiprocessing.get_context("fork").Process(target=_become, args=arguments)
            self.forks[client].start()
        for stream in streams:
            os.close(stream)

    def _reap(self) -> None:
        """A fork's session may hold the clients of other forks. It is reported once those are gone too."""
        codes: dict[socket.socket, int | None] = {}
        while ended := [
            client for client, fork in self.forks.items() if not fork.is_alive() or wait([client], 0)
        ]:
            for client in ended:
                fork = self.forks.pop(client)
                fork.kill()
                fork.join()
                end_session(fork.pid or 0)
                codes[client] = fork.exitcode
        for client, code in codes.items():
            with client, contextlib.suppress(OSError):
                client.sendall(str(code).encode())


def _main(listener: str, scratch: str) -> None:
    try:
        _Server(socket.socket(fileno=int(listener))).serve()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
