"""`fork_client.py SOCKET ARGUMENTS` does what `python ARGUMENTS` would, in a fork of the fork server.

The fork gets this process's streams, folder and environment, and the two end together. This file runs
without site-packages, so that it starts at once.
"""

import contextlib
import json
import os
import signal
import socket
import sys


def main(address: str, *arguments: str) -> None:
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"\n"], [0, 1, 2])
        request = {"arguments": arguments, "folder": os.getcwd(), "environment": dict(os.environ)}  # noqa: PTH109
        server.sendall(json.dumps(request).encode() + b"\n")
        # Until the server has taken the request up, there is no fork to wait for.
        server.recv(1)
        # The server then kills the fork, and answers once that is gone.
        signal.signal(signal.SIGTERM, lambda *_: server.shutdown(socket.SHUT_WR))
        answer = server.makefile().read()
    if not answer:
        sys.exit("The fork server has ended, perhaps for lack of memory.")
    if (code := int(answer)) < 0:
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
