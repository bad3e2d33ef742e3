"""The one-run lower bound on epsilon (Steinke, Nasr and Jagielski, 2023), and the noise that canaries met."""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from fedsim.store.canaries import CanaryEvidence, CanaryTally

SIGNIFICANCE = 0.05
# How many canaries to guess on, as shares of those expected in some batch. They share the significance level.
_GUESSED = (0.8, 0.2, 0.05)
# The most that an honest defense risks of being told that its noise is too small.
_FALSE_ALARMS = 1e-6


def one_run_bound(
    canaries: int, guesses: int, correct: int, delta: float, level: float = SIGNIFICANCE
) -> float:
    """The largest epsilon under which so many right guesses of fair coins are less likely than `level`."""

    def excess(epsilon: float) -> float:
        right = stats.binom(guesses, special.expit(epsilon))
        short = np.arange(1, correct + 1)
        slack = (np.cumsum(right.pmf(correct - short)) / short).max(initial=0)
        return float(right.sf(correct - 1) + 2 * canaries * delta * slack - level)

    # At the upper end, all guesses are right with a chance above one half.
    return float(optimize.brentq(excess, 0, math.log(2 * guesses), xtol=1e-4)) if excess(0) < 0 else 0.0


class Bound(NamedTuple):
    epsilon: float
    # What the same canaries would show if every guess were right.
    ceiling: float


def lower_bound(evidence: CanaryEvidence, delta: float) -> Bound:
    count, level = len(evidence.included), SIGNIFICANCE / len(_GUESSED)
    ranked = evidence.included[evidence.scores.argsort(descending=True, stable=True)]
    guesses = [math.ceil(share * count / 2 * (1 - evidence.tally.missed)) for share in _GUESSED]
    return Bound(
        max(one_run_bound(count, each, int(ranked[:each].sum()), delta, level) for each in guesses),
        max(one_run_bound(count, each, each, delta, level) for each in guesses),
    )


def measured_noise(tally: CanaryTally) -> float | None:
    """The noise's deviation over what a canary adds, as a noise multiplier is. None if it drowns them."""
    return math.sqrt(tally.noise / tally.blanks) / (tally.signal / tally.hits) if _exceeds(tally, 0) else None


def noise_is_too_small(tally: CanaryTally) -> bool:
    """This needs a Gaussian mechanism, but unlike the bound it can refute a large epsilon too."""
    return _exceeds(tally, 1 / tally.booked_noise) if tally.booked_noise else False


def _exceeds(tally: CanaryTally, deviations: float) -> bool:
    """Whether a canary surely adds more than so many of the noise's deviations."""
    if not tally.hits:
        return False
    largest_deviation = math.sqrt(tally.noise / stats.chi2.ppf(_FALSE_ALARMS / 2, tally.blanks))
    error = stats.norm.isf(_FALSE_ALARMS / 2) / math.sqrt(tally.hits)
    return bool(tally.signal / tally.hits > (deviations + error) * largest_deviation)
