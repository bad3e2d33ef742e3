"""Stage 6: how sure each record is, without the truth."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.placement import Placement
from attacks.untangle.review import Review

# A true token's activations lie within about 1e-4 of the span. One wrong token moves some by more than 1e-2.
_ON_THE_SPAN = 2e-3
_MOST_UNCERTIFIED = 0.99


@dataclass(frozen=True)
class Found:
    # With the tokens that open and close it, where they were found.
    tokens: list[int]
    confidence: float
    certified: bool = False


def certified_records(review: Review, special: SpecialTokens, known: Sequence[Found]) -> list[torch.Tensor]:
    """The slots of each record that the gradient proves. It does not tell how often a record was there."""
    proven = _on_the_spans(review)
    seen, certified = [each.tokens for each in known], []
    for slots in review.draft.records():
        tokens = review.draft.tokens[slots].tolist()
        if proven[slots].all() and tokens[-1] == special.end and tokens not in seen:
            seen.append(tokens)
            certified.append(slots)
    return certified


def _on_the_spans(review: Review) -> torch.Tensor:
    """While the batch has fewer tokens than the model is wide, each one's activations lie in the span."""
    if any(2 * len(span.basis) > span.basis.shape[1] for span in review.spans):
        # A span that fills its space holds wrong tokens too.
        return torch.zeros_like(review.draft.exact)
    distances = [span.distance(units) for span, units in zip(review.spans, review.units, strict=True)]
    return torch.stack(distances).amax(0) < _ON_THE_SPAN


def placed_records(draft: Draft, placement: Placement) -> list[Found]:
    """With no span to test them on, records are as sure as their tokens' places, if there is only one."""
    records = draft.records()
    rows = (draft.tokens[:, None] == placement.tokens).int().argmax(1)
    sureness = float(placement.probs[rows, draft.positions].mean()) if len(records) == 1 else 0.0
    return [Found(draft.tokens[slots].tolist(), min(sureness, _MOST_UNCERTIFIED)) for slots in records]


def uncertified_records(review: Review, threshold: float) -> list[Found]:
    """Confidence is the share of a record's tokens that explain the gradient clearly better than rivals."""
    draft, margins, found = review.draft, review.merits - threshold, []
    for slots in draft.records():
        share = float((margins[slots[1:-1]] > 0).sum()) / max(1, len(slots) - 2)
        found.append(Found(draft.tokens[slots].tolist(), min(share, _MOST_UNCERTIFIED)))
    return found
