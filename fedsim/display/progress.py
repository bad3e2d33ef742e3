"""Progress bars with the time that the whole job has left, or plain lines where output is not a terminal."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from fedsim.base import terminal
from fedsim.base.progress import Report, Tracker

_SECONDS_BETWEEN_LINES = 15
# In seconds. None where nothing has been measured.
TimeLeft = Callable[[], float | None]


@contextmanager
def progress_bars(left: TimeLeft = lambda: None) -> Iterator[Tracker]:
    """Yields a function that starts a bar from its description."""
    if not terminal.err.is_terminal:
        yield functools.partial(_lines, left)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[left]}"),
    )
    with Progress(*columns, console=terminal.err, refresh_per_second=2) as bars:

        def track(description: str) -> Report:
            task = bars.add_task(terminal.printable(description), total=None, left=time_left(left()))

            def report(done: float, total: float) -> None:
                estimate = time_left(left()) if done < total else ""
                bars.update(task, completed=100 * done / total, total=100, left=estimate)

            return report

        yield track


def time_left(seconds: float | None, of: str = "in the job") -> str:
    return f"(about {timedelta(seconds=round(seconds))} left {of})" if seconds and seconds >= 1 else ""


def _lines(left: TimeLeft, description: str) -> Report:
    start = last = time.monotonic()
    finished = False
    terminal.say(f"{description}: started {time_left(left())}".rstrip())

    def report(done: float, total: float) -> None:
        nonlocal last, finished
        now = time.monotonic()
        if done >= total and not finished:
            finished = True
            terminal.say(f"{description}: ended after {timedelta(seconds=round(now - start))}")
        elif 0 < done < total and now - last >= _SECONDS_BETWEEN_LINES:
            last = now
            terminal.say(f"{description}: {done / total:.0%} {time_left(left())}".rstrip())

    return report
