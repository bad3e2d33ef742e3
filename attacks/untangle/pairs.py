"""Pairs of texts. A word of the second text counts as a token of its own, with its segment's embedding added.

So the separator between the texts is an ordinary token, and only that of the second text ends a record.
"""

import torch

from attacks.untangle.encoder import Encoder
from attacks.untangle.placement import Placement

# The separators' places are not certain, so no position is ruled out for either text.
_LEAST_SHARE = 0.05


def by_text(placement: Placement, encoder: Encoder, start: int, separator: int) -> Placement:
    """With a row for each word in each text that may hold it."""
    words, exact, is_second = placement.words, placement.exact, placement.is_second
    is_separator, has_segments = words == separator, len(encoder.segment_rows) > 1
    differs = (words != start) & (is_separator | has_segments)
    # Without segment ids, the two separators have one embedding.
    exact = exact if has_segments else exact & ~is_separator[:, None]
    prior = differs[:, None] * _share_in_second_text(placement.probs[is_separator][0])
    second = torch.where(exact, is_second.float(), prior)

    def split(table: torch.Tensor, share: torch.Tensor = second) -> torch.Tensor:
        return torch.cat([table * (1 - share), table * share])

    probs, always = split(placement.probs), is_separator | ~placement.probs.any(1)
    kept = probs.any(1) | torch.cat([always, always & differs])
    known = placement.unmasked
    if known:
        rows = known.rows + len(words) * is_second[known.rows, known.positions]
        known = known._replace(rows=kept.cumsum(0)[rows] - 1)
    return Placement(
        tokens=torch.cat([words, words + len(encoder.words)])[kept],
        words=words.repeat(2)[kept],
        probs=probs[kept],
        exact=torch.cat([exact & ~is_second, exact & is_second])[kept],
        is_second=is_second.repeat(2, 1)[kept],
        rates=split(placement.rates, prior)[kept].clamp_min(_LEAST_SHARE * float(placement.rates.min())),
        shares=split(placement.shares)[kept],
        taken=placement.taken.repeat(2, 1)[kept],
        steps=placement.steps.repeat(2)[kept],
        unmasked=known,
    )


def _share_in_second_text(separators: torch.Tensor) -> torch.Tensor:
    """At each position. The first half of the separators are taken to divide, and the rest to end."""
    weights = separators + _LEAST_SHARE / len(separators)
    return (2 * (weights.cumsum(0) - weights) / weights.sum()).clamp(_LEAST_SHARE, 1 - _LEAST_SHARE)
