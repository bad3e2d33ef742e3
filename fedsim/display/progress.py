"""Progress bars with the time left, or plain lines where output is not a terminal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from fedsim.base import terminal
from fedsim.base.progress import Report, Tracker

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress_bars() -> Iterator[Tracker]:
    """Yields a function that starts a bar from its description."""
    if not terminal.err.is_terminal:
        yield _lines
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
    )
    # A round can take minutes, and rich's default window of 30 s would then hold no sample.
    with Progress(*columns, console=terminal.err, speed_estimate_period=3600, refresh_per_second=2) as bars:

        def track(description: str) -> Report:
            task = bars.add_task(terminal.printable(description), total=None)
            return lambda done, total: bars.update(task, completed=100 * done / total, total=100)

        yield track


def _lines(description: str) -> Report:
    start = last = time.monotonic()
    finished = False
    terminal.say(f"{description}: started")

    def report(done: float, total: float) -> None:
        nonlocal last, finished
        now = time.monotonic()
        if done >= total and not finished:
            finished = True
            terminal.say(f"{description}: ended after {timedelta(seconds=round(now - start))}")
        elif 0 < done < total and now - last >= _SECONDS_BETWEEN_LINES:
            last, left = now, timedelta(seconds=round((now - start) * (total - done) / done))
            terminal.say(f"{description}: {done / total:.0%}, about {left} left")

    return report
