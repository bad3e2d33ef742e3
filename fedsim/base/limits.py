"""The cores and memory that this process may use, within the limits of its control groups.

Ray's helpers read the root group only, which misses a Slurm job's or a systemd unit's limits. Attacks
must also run where Ray is not installed.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The limit, the usage, and the prefix of the keys in memory.stat: in cgroup v2, then v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def usable_cpus() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        quota = _words(group, "cpu.max") or _words(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            limits.append(int(quota[0]) // int(quota[1]))
    return max(1, min(limits))


def memory_limit() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_memory() -> int:
    """The bytes of main memory that this process may still take, within a container's limit too."""
    return max(
        0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits())])
    )


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit and its usage, without the file cache, which the kernel frees on demand."""
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit = "".join(_words(group, limit_file))
            if limit.isdigit():
                words = _words(group, "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                cache = sum(int(stat.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
                yield int(limit), sum(map(int, _words(group, usage_file))) - cache


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, since a limit on any of them applies."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = _GROUPS / (controller if controllers else ""), Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _words(group: Path, *names: str) -> list[str]:
    return [word for name in names if (group / name).exists() for word in (group / name).read_text().split()]
