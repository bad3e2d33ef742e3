"""From matches at several points and in several rounds to one score a record."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

# Fewer unused records than this say little about the scores of all others.
_FEWEST_UNUSED = 16
# The lower quartile of a standard normal variable's size.
_QUARTILE = 0.32
# A handicap and a head start, in standard deviations.
_REVERSED, _FIRST_POINT = 2.0, 1.0
# How much a point is preferred for each standard deviation that it leads by.
_SHARPNESS = 2.0


class Findings(NamedTuple):
    """What one update shows."""

    scores: torch.Tensor
    loss_drop: torch.Tensor
    cosine: torch.Tensor
    # The scores of all lineups' records, one after the other.
    lineups: torch.Tensor
    # Of several rounds: the scores at the earliest point alone.
    early: torch.Tensor | None = None


def shows_the_null(unused: torch.Tensor) -> bool:
    return int(unused.sum()) >= _FEWEST_UNUSED


def _null(scores: torch.Tensor, unused: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The centre and spread of the scores of records that were not trained on, along the last axis."""
    if shows_the_null(unused):
        unused_scores = scores[..., unused]
        return unused_scores.mean(-1, keepdim=True), unused_scores.std(-1, keepdim=True).clamp_min(1e-3)
    if len(unused) < _FEWEST_UNUSED:
        return torch.zeros(()), torch.ones(())
    return torch.zeros(()), (scores.abs().quantile(0.25, -1, keepdim=True) / _QUARTILE).clamp_min(1e-3)


def standardised(scores: torch.Tensor, unused: torch.Tensor) -> torch.Tensor:
    centre, spread = _null(scores, unused)
    return (scores - centre) / spread


def either_sign(scores: torch.Tensor, unused: torch.Tensor) -> torch.Tensor:
    """In a deep model, dropout or drift can reverse a record's gradient, so a strong mismatch counts too."""
    centre, spread = _null(scores, unused)
    return torch.logaddexp((scores - centre) / spread, (-scores - centre.abs()) / spread - _REVERSED)


def over_points(points: torch.Tensor) -> torch.Tensor:
    """A soft maximum: the mean where all are faint, and the largest where one stands out."""
    return torch.cat([points[:1] + _FIRST_POINT, points[1:]]).logsumexp(0)


def where_it_was_seen(points: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """Each lineup's scores, from the points at which its records match better than other lineups' do."""
    if not sizes:
        return points[0]
    level = (points - points.mean(1, keepdim=True)) / points.std(1, correction=0, keepdim=True).clamp_min(
        1e-6
    )
    weights = [(_SHARPNESS * each.mean(1)).softmax(0) for each in level.split(sizes, 1)]
    return torch.cat([weight @ each for weight, each in zip(weights, points.split(sizes, 1), strict=True)])


def over_rounds(rounds: torch.Tensor) -> torch.Tensor:
    """Stouffer's sum over a record's best rounds, however many those are. It may have missed the others."""
    sums = rounds.sort(0, descending=True).values.cumsum(0)
    return (sums / torch.arange(1, len(rounds) + 1).sqrt()[:, None]).amax(0)


def together(updates: Sequence[Findings]) -> Findings:
    def mean(name: str) -> torch.Tensor:
        return torch.stack([getattr(each, name) for each in updates]).nan_to_num(0, 0, 0).mean(0)

    scores = over_rounds(torch.stack([each.scores for each in updates]))
    return Findings(scores, mean("loss_drop"), mean("cosine"), mean("lineups"), updates[0].early)


def less_their_values(lineups: Sequence[torch.Tensor], values: Sequence[Hashable]) -> list[torch.Tensor]:
    """A loud value scores high in any record, so what it scores in the other lineups is taken away."""
    if not lineups:
        return []
    scores, numbers = torch.cat([each - each.mean() for each in lineups]), dict[Hashable, int]()
    index = torch.tensor([numbers.setdefault(value, len(numbers)) for value in values])
    # Over one more than their count, since a mean of few is mostly chance.
    elsewhere = (index.bincount(scores)[index] - scores) / index.bincount()[index]
    return list((scores - elsewhere).split(list(map(len, lineups))))
