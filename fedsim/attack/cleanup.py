"""Giving back the memory that an attack leaves behind."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

import psutil
import torch

# A collection takes a moment, which the many attacks on a small model would feel.
_WORTH_COLLECTING_BYTES = 64 << 20


@contextlib.contextmanager
def memory_returned(device: torch.device) -> Iterator[None]:
    """A model with hooks refers to itself, and Python collects by the count of objects, not by their size."""
    process = psutil.Process()
    before = process.memory_info().rss
    yield
    if device.type != "cpu" or process.memory_info().rss - before > _WORTH_COLLECTING_BYTES:
        gc.collect()
        trim_heap()


def trim_heap() -> None:
    """glibc keeps what was freed between other blocks."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
