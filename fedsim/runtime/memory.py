"""Measuring memory, for the benchmarks."""

import resource
import sys
from pathlib import Path


def own_peak_bytes() -> int:
    """The most that this process has held in memory."""
    status = Path("/proc/self/status")
    if status.exists():
        # Linux's getrusage carries the parent's peak over into a process that it starts.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
