"""How long a job has left, from what it has measured, and how long it may take."""

import re
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from fedsim.base.errors import InputError
from fedsim.base.progress import Report, Tracker

_UNITS = {"h": 3600, "m": 60, "s": 1}
# Until a step has done this share of its work, its time is mostly that of setting up.
_TELLING_SHARE = 0.01


class Step(NamedTuple):
    """Steps of one kind are taken to last equally long for each unit of their size."""

    kind: str
    size: int = 1


@dataclass
class Clock:
    """A step is a round, an evaluation, a study's run, or one attack on a group of updates.

    Args:
        limit: In seconds from now, after which attacks stop.
        updates_expected: How many updates are still to be attacked, beyond those in the queue.
        controls_expected: The same, for the control.
    """

    limit: float | None = None
    updates_expected: int = 0
    controls_expected: int = 0
    _start: float = field(default_factory=time.monotonic)
    _seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    _queue: list[Step] = field(default_factory=list)
    _step_start: float = field(default_factory=time.monotonic)
    _step_share: float = 0.0
    _set_up_until: float = 0.0

    @classmethod
    def limited_to(cls, duration: str | None) -> Self:
        if duration is None:
            return cls()
        parts = re.findall(r"(\d+(?:\.\d+)?)([hms])", duration)
        seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
        if not seconds or "".join(map("".join, parts)) != duration:
            raise InputError(f"--time-limit takes a time such as 90s, 10m or 1h30m, and got '{duration}'.")
        return cls(seconds)

    @property
    def allowed(self) -> float | None:
        """The seconds that the limit still allows."""
        return None if self.limit is None else max(0.0, self._start + self.limit - time.monotonic())

    def begin(self, steps: Sequence[Step]) -> None:
        self._queue, self._step_start, self._step_share = list(steps), time.monotonic(), 0.0

    def begin_attacks(self, steps: Sequence[Step]) -> None:
        self.begin(steps)
        left = self.updates_expected - sum(each.size for each in steps)
        self.updates_expected, self.controls_expected = (
            max(0, left),
            max(0, self.controls_expected + min(0, left)),
        )

    def watching(self, track: Tracker) -> Tracker:
        """`track`, through which the clock also learns how far the current step is."""

        def watched(description: str) -> Report:
            report = track(description)

            def both(done: float, total: float) -> None:
                self._step_share = done / total if done >= _TELLING_SHARE * total else 0.0
                if not self._step_share and self._set_up_until < self._step_start:
                    self._set_up_until = time.monotonic()
                report(done, total)

            return both

        return watched

    def step_done(self, count: int = 1, measured: bool = True) -> None:
        now, steps, self._queue = time.monotonic(), self._queue[:count], self._queue[count:]
        for kind, size in steps if measured else ():
            self._seconds[kind].append((now - self._step_start) / count / size)
        self._step_start, self._step_share = now, 0.0

    def left(self) -> float | None:
        """None until the current kind of step is measured. A later kind counts as the longest so far."""
        spent, typical = time.monotonic() - self._step_start, self._typical()
        working = min(spent, time.monotonic() - self._set_up_until)
        rest = working / self._step_share - working if self._step_share else None
        if self._queue and rest is not None:
            typical.setdefault(self._queue[0].kind, (spent + rest) / self._queue[0].size)
        if not typical or (self._queue and self._queue[0].kind not in typical):
            return None
        unknown = max(typical.values())
        steps = [typical.get(kind, unknown) * size for kind, size in self._queue]
        if steps:
            steps[0] = max(0.0, steps[0] - spent) if rest is None else rest
        return sum(steps) + (self.updates_expected + self.controls_expected) * unknown

    def _typical(self) -> dict[str, float]:
        # The first step of a kind also waits for processes to start and models to load.
        return {kind: statistics.fmean(seconds[1:] or seconds) for kind, seconds in self._seconds.items()}
