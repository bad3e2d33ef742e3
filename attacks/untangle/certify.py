"""Stage 6: how sure each record is, without the truth."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.placement import Placement
from attacks.untangle.review import Review
from attacks.untangle.spans import Span

# A true token's activations lie within about 1e-4 of the span. One wrong token moves some by more than 1e-2.
_ON_THE_SPAN = 2e-3
_CLEARLY_FARTHER = 20
_MOST_UNCERTIFIED = 0.99
# A round is idle unless it brings the cost below this share of the lowest so far.
_PROGRESS = 0.99


@dataclass(frozen=True)
class Found:
    # With the tokens that open and close it, where they were found.
    tokens: list[int]
    confidence: float
    certified: bool = False


def uncertified(tokens: list[int], confidence: float) -> Found:
    return Found(tokens, min(confidence, _MOST_UNCERTIFIED))


class Answer:
    """The best that a search has found so far."""

    def __init__(self, special: SpecialTokens, others: list[Found]) -> None:
        self.special, self.others, self.lowest_cost = special, others, math.inf
        self.certified: list[Found] = []
        self.rounds = self.idle_rounds = 0

    @property
    def found(self) -> list[Found]:
        """Surest first."""
        return [*self.certified, *sorted(self.others, key=lambda each: -each.confidence)]

    def improves(self, cost: float) -> bool:
        self.idle_rounds = 0 if cost < _PROGRESS * self.lowest_cost else self.idle_rounds + 1
        lowest, self.lowest_cost = self.lowest_cost, min(cost, self.lowest_cost)
        return cost < lowest

    def certify(self, review: Review, records: list[torch.Tensor]) -> torch.Tensor:
        """Returns the records' slots. Their activations stay on as part of every fit."""
        self.certified += [Found(review.draft.tokens[slots].tolist(), 1.0, True) for slots in records]
        gone = torch.cat(records)
        for span, units in zip(review.spans, review.units, strict=True):
            span.peeled = torch.cat([span.peeled, units[gone]])
        self.others, self.lowest_cost = [], math.inf
        return gone


def certified_records(
    review: Review,
    special: SpecialTokens,
    known: Sequence[Found],
    anchors_prove: Callable[[torch.Tensor], bool] = lambda tokens: False,
) -> list[torch.Tensor]:
    """The slots of each record that the gradient proves. It does not tell how often a record was there."""
    proven = _on_the_spans(review)
    seen, certified = [each.tokens for each in known], []
    for slots in review.draft.records():
        tokens = review.draft.tokens[slots]
        is_new = tokens[-1] == special.end and tokens.tolist() not in seen
        if is_new and (proven[slots].all() or anchors_prove(tokens)):
            seen.append(tokens.tolist())
            certified.append(slots)
    return certified


def _on_the_spans(review: Review) -> torch.Tensor:
    """While the batch has fewer tokens than the model is wide, each one's activations lie in the span."""
    rank, width = max(span.basis.shape for span in review.spans)
    # A span that fills its space holds wrong tokens too, and one far smaller than the batch holds none.
    if 2 * rank > width or review.draft.size > 2 * rank:
        return torch.zeros_like(review.draft.exact)
    return _distances(review.spans, review.units) < _ON_THE_SPAN


def order_shows(review: Review, slots: torch.Tensor) -> bool:
    """Relative positions may move activations so little that a wrong order lies near the spans too."""
    encoder, tokens, positions = review.encoder, review.draft.tokens[slots], review.draft.positions[slots]
    unlike = (tokens[1:-2] != tokens[2:-1]).nonzero()[:, 0] + 1
    if not len(unlike):
        return True
    middle = int(unlike[len(unlike) // 2])
    tokens[[middle, middle + 1]] = tokens[[middle + 1, middle]]
    swapped = encoder.run(tokens, positions, torch.zeros_like(tokens)).activations
    units = [span.units(each) for span, each in zip(review.spans, swapped, strict=True)]
    own = _distances(review.spans, [each[slots] for each in review.units])
    return bool(_distances(review.spans, units).max() > _CLEARLY_FARTHER * own.max())


def _distances(spans: Sequence[Span], units: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([span.distance(own) for span, own in zip(spans, units, strict=True)]).amax(0)


def placed_records(draft: Draft, placement: Placement) -> list[Found]:
    """With no span to test them on, records are as sure as their tokens' places, if there is only one."""
    records = draft.records()
    rows = placement.rows_of(draft.tokens)
    sureness = float(placement.probs[rows, draft.positions].mean()) if len(records) == 1 else 0.0
    return [uncertified(draft.tokens[slots].tolist(), sureness) for slots in records]


def uncertified_records(review: Review, threshold: float) -> list[Found]:
    """Confidence is the share of a record's tokens that explain the gradient clearly better than rivals."""
    draft, margins, found = review.draft, review.merits - threshold, []
    for slots in draft.records():
        share = float((margins[slots[1:-1]] > 0).sum()) / max(1, len(slots) - 2)
        found.append(uncertified(draft.tokens[slots].tolist(), share))
    return found
