"""Means with 95% intervals, over batches that come in groups of one training seed."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import stdtrit


class Estimate(NamedTuple):
    mean: float
    # Half of the width of Student's interval. None for a single value.
    margin: float | None
    samples: int

    def interval(self, top: float) -> tuple[float, float] | None:
        """Cut off where the scale ends, since no mean can lie beyond."""
        if self.margin is None:
            return None
        return max(0.0, self.mean - self.margin), min(top, self.mean + self.margin)


def estimate(by_seed: Sequence[Sequence[float | None]]) -> Estimate | None:
    """Student's interval over the batches, or over the seeds' means where those differ more."""
    groups = [known for group in by_seed if (known := [value for value in group if value is not None])]
    values = [value for group in groups for value in group]
    if not values:
        return None
    if len(values) == 1:
        return Estimate(values[0], None, 1)
    errors = [(_standard_error(values), len(values))]
    if len(groups) > 1:
        errors.append((_standard_error(list(map(statistics.fmean, groups))), len(groups)))
    error, count = max(errors)
    return Estimate(statistics.fmean(values), float(stdtrit(count - 1, 0.975)) * error, len(values))


def _standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / len(values) ** 0.5
