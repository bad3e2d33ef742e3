"""How long work reports on itself, without knowing who listens."""

from collections.abc import Callable

# Takes the work done and the work in all.
Report = Callable[[float, float], None]
# Takes a description of some work, and returns the function that reports on it.
Tracker = Callable[[str], Report]


def untracked(description: str) -> Report:
    return lambda done, total: None
