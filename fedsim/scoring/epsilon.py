"""The one-run lower bound on epsilon (Steinke, Nasr and Jagielski, 2023), and the noise that canaries met."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from fedsim.store.canaries import CanaryEvidence, CanaryTally

SIGNIFICANCE = 0.05
# How many canaries to guess on, as shares of those expected in some batch. They share the significance level.
_GUESSED = (0.8, 0.2, 0.05)
# The chance that a run of honest clients fails by each of the two tests. Together it is below 1 in 1,000.
_FALSE_ALARMS_BY_GUESSES, _FALSE_ALARMS_BY_NOISE = 5e-4, 1e-6


def one_run_bound(
    canaries: int, guesses: int, correct: int, delta: float, level: float = SIGNIFICANCE
) -> float:
    """The largest epsilon under which so many right guesses of fair coins are less likely than `level`."""

    def excess(epsilon: float) -> float:
        right = stats.binom(guesses, special.expit(epsilon))
        short = np.arange(1, correct + 1)
        slack = (np.cumsum(right.pmf(correct - short)) / short).max(initial=0)
        return float(right.sf(correct - 1) + 2 * canaries * delta * slack - level)

    return _largest_epsilon(excess, guesses)


def independent_bound(canaries: int, guesses: int, correct: int, delta: float, level: float) -> float:
    """As `one_run_bound`, for canaries that are sampled and noised independently, as in DP-SGD.

    Each is then no easier to guess than under randomised response that gives the coin away with chance
    delta (Kairouz, Oh and Viswanath, 2015). `one_run_bound` must allow for many being given away together,
    which leaves it almost no power at a small `level`.
    """
    given_away = np.arange(correct)
    chances = stats.binom.pmf(given_away, canaries, delta)
    all_given_away = stats.binom.sf(correct - 1, canaries, delta)

    def excess(epsilon: float) -> float:
        rest_guessed = stats.binom.sf(correct - given_away - 1, guesses, special.expit(epsilon))
        return float(chances @ rest_guessed + all_given_away - level)

    return _largest_epsilon(excess, guesses)


def _largest_epsilon(excess: Callable[[float], float], guesses: int) -> float:
    # At the upper end, all guesses are right with a chance above one half.
    return float(optimize.brentq(excess, 0, math.log(2 * guesses), xtol=1e-4)) if excess(0) < 0 else 0.0


class Bound(NamedTuple):
    epsilon: float
    # What the same canaries would show if every guess were right.
    ceiling: float


def lower_bound(evidence: CanaryEvidence, delta: float) -> Bound:
    count, level, results = len(evidence.included), SIGNIFICANCE / len(_GUESSED), _guess(evidence)
    return Bound(
        max(one_run_bound(count, guesses, correct, delta, level) for guesses, correct in results),
        max(one_run_bound(count, guesses, guesses, delta, level) for guesses, _ in results),
    )


def refutes_below(evidence: CanaryEvidence, delta: float, clients: int) -> float:
    """A claimed epsilon below this is false. `clients` is how many are tested in the run."""
    count, level = len(evidence.included), _FALSE_ALARMS_BY_GUESSES / clients / len(_GUESSED)
    return max(
        independent_bound(count, guesses, correct, delta, level) for guesses, correct in _guess(evidence)
    )


def _guess(evidence: CanaryEvidence) -> list[tuple[int, int]]:
    """For each number of guesses that the top scorers were included: that number, and how many were right."""
    ranked = evidence.included[evidence.scores.argsort(descending=True, stable=True)]
    drawn = len(ranked) / 2 * (1 - evidence.tally.missed)
    numbers = [math.ceil(share * drawn) for share in _GUESSED]
    return [(guesses, int(ranked[:guesses].sum())) for guesses in numbers]


def measured_noise(tally: CanaryTally) -> float | None:
    """The noise's deviation over what a canary adds, as a noise multiplier is. None if it hides them."""
    if not _exceeds(tally, 0, _FALSE_ALARMS_BY_NOISE):
        return None
    return math.sqrt(tally.noise / tally.blanks) / (tally.signal / tally.hits)


def noise_is_too_small(tally: CanaryTally, clients: int) -> bool:
    """This needs a Gaussian mechanism, but unlike the bound it can refute a large epsilon too."""
    if not tally.booked_noise:
        return False
    return _exceeds(tally, 1 / tally.booked_noise, _FALSE_ALARMS_BY_NOISE / clients)


def _exceeds(tally: CanaryTally, deviations: float, level: float) -> bool:
    """Whether a canary adds significantly more than so many of the noise's deviations."""
    if not tally.hits:
        return False
    largest_deviation = math.sqrt(tally.noise / stats.chi2.ppf(level / 2, tally.blanks))
    error = stats.norm.isf(level / 2) / math.sqrt(tally.hits)
    return bool(tally.signal / tally.hits > (deviations + error) * largest_deviation)
