"""Stage 6: how sure each record is, without the truth."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from attacks.untangle.draft import Draft, Marks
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


def certified_records(review: Review, marks: Marks, known: Sequence[Found]) -> list[torch.Tensor]:
    """The cells of each record that the gradient proves. It does not tell how often a record was there."""
    proven = _on_the_spans(review)
    seen, certified = [each.tokens for each in known], []
    for cells in review.draft.records():
        tokens = review.draft.tokens[cells].tolist()
        if proven[cells].all() and tokens[-1] == marks.end and tokens not in seen:
            seen.append(tokens)
            certified.append(cells)
    return certified


def _on_the_spans(review: Review) -> torch.Tensor:
    """While the batch has fewer tokens than the model is wide, each one's activations lie in the span."""
    if any(2 * len(span.basis) > span.basis.shape[1] for span in review.spans):
        # A span that fills its space holds wrong tokens too.
        return torch.zeros_like(review.draft.pinned)
    distances = [span.distance(units) for span, units in zip(review.spans, review.units, strict=True)]
    return torch.stack(distances).amax(0) < _ON_THE_SPAN


def placed_records(draft: Draft, placement: Placement) -> list[Found]:
    """With no span to test them on, records are as sure as their tokens' places, if there is only one."""
    records = draft.records()
    rows = (draft.tokens[:, None] == placement.tokens).int().argmax(1)
    sureness = float(placement.chances[rows, draft.positions].mean()) if len(records) == 1 else 0.0
    return [Found(draft.tokens[cells].tolist(), min(sureness, _MOST_UNCERTIFIED)) for cells in records]


def uncertified_records(review: Review, bar: float) -> list[Found]:
    """Confidence is the share of a record's tokens that explain the gradient clearly better than rivals."""
    draft, margins, found = review.draft, review.merits - bar, []
    for cells in draft.records():
        share = float((margins[cells[1:-1]] > 0).sum()) / max(1, len(cells) - 2)
        found.append(Found(draft.tokens[cells].tolist(), min(share, _MOST_UNCERTIFIED)))
    return found
