"""The first estimate of how many records reach each position."""

from collections.abc import Sequence

import numpy as np

from attacks._engine.lengths import SHORTEST
from attacks.untangle.placement import Placement
from attacks.untangle.reading import TokenCount
from fedsim import Training

# The variance of a position's expected number of distinct tokens, for each record that reaches it.
_VARIANCE_PER_RECORD = 0.25
_SHARED_END_LOG_ODDS = np.log(0.4)
_IMPOSSIBLE = -1e9
# Records that share a token at a position count once there, so an upper quantile is nearer the truth.
_COUNT_QUANTILE = 0.75
_DEVIATIONS = 2.5


def record_count(placement: Placement, nominal: int, training: Training) -> int:
    """Estimates a private batch size from the number of tokens at the first positions.

    A noisy placement shows too few, so an estimate that the sampling rules out gives way to `nominal`.
    """
    mass = placement.probs.sum(0)[1 : placement.longest // 3 + 2]
    seen = round(float(mass.quantile(_COUNT_QUANTILE)))
    tolerance = _DEVIATIONS * nominal**0.5 if training.sampling == "poisson" else training.batch_size - 1
    has_room = seen * (placement.longest - 2) >= len(placement.tokens) - 2
    return seen if has_room and seen >= nominal - tolerance else nominal


def likely_sizes(
    placement: Placement, end_token: int, records: int, count: TokenCount, lengths: Sequence[int] | None
) -> list[int]:
    if lengths:
        return [sum(length > position for length in lengths) for position in range(max(lengths))]
    sizes = column_sizes(placement, end_token, records, count.total)
    return (
        sizes if sum(sizes) >= count.minimum else column_sizes(placement, end_token, records, count.minimum)
    )


def column_sizes(placement: Placement, end_token: int, records: int, total: int | None) -> list[int]:
    """The number of records at each position, from the placement. `total` is their sum, if known."""
    probs, is_end = placement.probs.cpu().numpy(), (placement.tokens == end_token).cpu().numpy()
    mass, counts = probs.sum(0), np.arange(records + 1)
    # Without a total, the first third of the positions is taken to be full.
    per_record = mass.sum() / total if total else np.median(mass[1 : len(mass) // 3 + 2]) / records
    fits = -((mass[:, None] / max(per_record, 1e-6) - counts) ** 2) / (
        2 * _VARIANCE_PER_RECORD * (counts + 1)
    )
    fits = fits.clip(min=-_VARIANCE_PER_RECORD * (counts + 1) - 8) * min(1, per_record)
    fits[counts < np.maximum(1, placement.exact.sum(0).cpu().numpy().clip(max=records))[:, None]] = (
        _IMPOSSIBLE
    )
    fits[:SHORTEST, :records] = _IMPOSSIBLE
    ends = probs[is_end][0].clip(0.01, 0.999)
    ends = np.log(ends / (1 - ends))
    if not total:
        return _likeliest(fits, ends)
    # Bisection on a Lagrange multiplier, until the sizes sum to the total.
    low, high = -5.0, 5.0
    for _ in range(16):
        middle = (low + high) / 2
        low, high = (
            (low, middle) if sum(_likeliest(fits + middle * counts, ends)) >= total else (middle, high)
        )
    return _likeliest(fits + high * counts, ends)


def _likeliest(fits: np.ndarray, ends: np.ndarray) -> list[int]:
    """The sizes that never grow and score highest, by Viterbi's algorithm."""
    counts = np.arange(fits.shape[1])
    ending = counts[:, None] - counts
    best, choices = fits[0], []
    for fit, end in zip(fits[1:], ends, strict=False):
        repeats = (ending - 1) * min(_SHARED_END_LOG_ODDS, end)
        scores = best[:, None] + np.where(ending < 0, -np.inf, (ending > 0) * (end + repeats))
        choices.append(scores.argmax(0))
        best = scores.max(0) + fit
    sizes = [int((best + (counts - 1) * _SHARED_END_LOG_ODDS).argmax())]
    for choice in reversed(choices):
        sizes.append(int(choice[sizes[-1]]))
    return sizes[::-1]
