"""Does the true batch score higher than other batches of the same client would?"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp
from scipy.stats import rankdata

from fedsim.decision.policy import POLICY

_DRAWS = 9999
# Fewer draws, each with the p-value above which they settle that it is far from significant.
_FIRST_DRAWS = ((199, 0.25), (999, 0.04))
# A p-value near the least that those allow is measured again with more.
_UNRESOLVED, _MORE_DRAWS, _MOST_FOR_MORE_DRAWS = 1e-3, 99_999, 600
_DRAWS_AT_ONCE = 1000


class Stratum(NamedTuple):
    """One client's records: a row each, with the batch's first, and a column for each score."""

    values: np.ndarray
    batch: int


def has_few_batches(strata: Sequence[Stratum], records: Sequence[int]) -> bool:
    """`records` counts the distinct ones of each."""
    batches = (math.comb(count, min(each.batch, count)) for each, count in zip(strata, records, strict=True))
    return math.prod(batches) < POLICY.fewest_batches


def p_value(strata: Sequence[Stratum]) -> float | None:
    """How often a batch drawn at random has some score whose sum is as unusual as the true batch's best.

    That corrects for the number of scores (Westfall and Young's min-p). None if no other batch can be drawn.
    """
    strata = [each for each in strata if 0 < each.batch < len(each.values)]
    if not strata:
        return None
    columns = range(strata[0].values.shape[1])
    if not any(np.ptp(each.values, axis=0).any() for each in strata):
        return 1.0
    for draws, settled in _FIRST_DRAWS:
        if (found := _drawn_p_value(strata, draws)) > settled:
            return found
    # Draws cannot resolve a p-value below one over their number, which a correction for many rounds needs.
    bound = len(columns) * min(_chernoff_bound(strata, column) for column in columns)
    if bound < 1 / _DRAWS:
        return bound
    found = _drawn_p_value(strata, _DRAWS)
    if found <= _UNRESOLVED and sum(len(each.values) for each in strata) <= _MOST_FOR_MORE_DRAWS:
        found = _drawn_p_value(strata, _MORE_DRAWS)
    return min(found, bound)


def _drawn_p_value(strata: Sequence[Stratum], draws: int) -> float:
    rng = np.random.default_rng(0)
    sums = sum(_sums(each, draws, rng) for each in strata)
    # Rounded, so that the order of a sum does not break a tie.
    as_high = rankdata(-np.round(sums, 9), method="max", axis=0).min(1)
    return float((as_high <= as_high[0]).mean())


def _sums(stratum: Stratum, draws: int, rng: np.random.Generator) -> np.ndarray:
    """The true batch's, and then those of the draws."""
    values, batch = stratum
    parts = [values[:batch].sum(0, keepdims=True)]
    for start in range(0, draws, _DRAWS_AT_ONCE):
        keys = rng.random((min(_DRAWS_AT_ONCE, draws - start), len(values)))
        parts.append((keys <= np.partition(keys, batch - 1, axis=1)[:, batch - 1, None]) @ values)
    return np.concatenate(parts)


def _chernoff_bound(strata: Sequence[Stratum], column: int) -> float:
    """The bound holds for draws without replacement too (Hoeffding, 1963, theorem 4)."""

    def log_bound(log_rate: float) -> float:
        scaled = [(each.values[:, column] * math.exp(log_rate), each.batch) for each in strata]
        return sum(
            batch * logsumexp(values, b=1 / len(values)) - values[:batch].sum() for values, batch in scaled
        )

    return math.exp(min(0.0, minimize_scalar(log_bound, bounds=(-5, 8), method="bounded").fun))
