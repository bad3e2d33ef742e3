"""Ending a process together with all that it started."""

import contextlib
import os
import time

import psutil

_PATIENCE_SECONDS = 10


def end_session(leader: int) -> None:
    """Kill every process in the session that `leader` began, except the caller.

    A session keeps hold of processes whose parent has died, which a walk over children would miss.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (members := _members(leader)) and time.monotonic() < deadline:
        for process in members:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _members(leader: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            ours = process.pid != os.getpid() and os.getsid(process.pid) == leader
            if ours and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members
