"""Certificates and confidence: how sure each record is, judged without the truth."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.evaluation import Evaluation
from attacks.untangle.placement import Placement
from attacks.untangle.spans import Span

# A true token's activations lie within about 1e-4 of the span. One wrong token moves some by more than 1e-2.
SPAN_TOLERANCE = 2e-3
# A certified record fits this many times better than its small edits do.
CERTIFICATE_MARGIN = 20
_MAX_UNCERTIFIED_CONFIDENCE = 0.99
# A round is idle unless it brings the cost below this share of the lowest so far.
_PROGRESS = 0.99


@dataclass(frozen=True)
class Recovered:
    # Includes the start and end tokens, where they were found.
    tokens: list[int]
    confidence: float
    certified: bool = False


def uncertified(tokens: list[int], confidence: float) -> Recovered:
    return Recovered(tokens, min(confidence, _MAX_UNCERTIFIED_CONFIDENCE))


class SearchState:
    """The best that a search has found so far."""

    def __init__(self, special: SpecialTokens, others: list[Recovered]) -> None:
        self.special, self.others, self.lowest_cost = special, others, math.inf
        self.certified: list[Recovered] = []
        self.rounds = self.idle_rounds = 0

    @property
    def found(self) -> list[Recovered]:
        """In order of falling confidence."""
        return [*self.certified, *sorted(self.others, key=lambda record: -record.confidence)]

    def improves(self, cost: float) -> bool:
        self.idle_rounds = 0 if cost < _PROGRESS * self.lowest_cost else self.idle_rounds + 1
        lowest, self.lowest_cost = self.lowest_cost, min(cost, self.lowest_cost)
        return cost < lowest

    def certify(self, evaluation: Evaluation, records: list[torch.Tensor]) -> torch.Tensor:
        """Marks records as certified and returns their slots. Their activations stay in every later fit."""
        self.certified += [Recovered(evaluation.draft.tokens[slots].tolist(), 1.0, True) for slots in records]
        gone = torch.cat(records)
        for span, units in zip(evaluation.spans, evaluation.units, strict=True):
            span.certified_units = torch.cat([span.certified_units, units[gone]])
        self.others, self.lowest_cost = [], math.inf
        return gone


def certified_records(
    evaluation: Evaluation,
    special: SpecialTokens,
    known: Sequence[Recovered],
    anchors_certify: Callable[[torch.Tensor], bool] = lambda tokens: False,
) -> list[torch.Tensor]:
    """The slots of each newly certified record. A record that occurs twice is certified once."""
    proven = _on_the_spans(evaluation)
    seen, certified = [record.tokens for record in known], []
    for slots in evaluation.draft.records():
        tokens = evaluation.draft.tokens[slots]
        is_new = tokens[-1] == special.end and tokens.tolist() not in seen
        if is_new and (proven[slots].all() or anchors_certify(tokens)):
            seen.append(tokens.tolist())
            certified.append(slots)
    return certified


def _on_the_spans(evaluation: Evaluation) -> torch.Tensor:
    """While the batch has fewer tokens than the model is wide, each one's activations lie in the span."""
    rank, width = max(span.basis.shape for span in evaluation.spans)
    # A nearly full span also contains wrong tokens, and one far smaller than the batch contains none.
    if 2 * rank > width or evaluation.draft.size > 2 * rank:
        return torch.zeros_like(evaluation.draft.exact)
    return _distances(evaluation.spans, evaluation.units) < SPAN_TOLERANCE


def order_is_identified(evaluation: Evaluation, slots: torch.Tensor) -> bool:
    """Whether a swap of two neighbours fits clearly worse. With relative positions it may not."""
    encoder, tokens, positions = (
        evaluation.encoder,
        evaluation.draft.tokens[slots],
        evaluation.draft.positions[slots],
    )
    unlike = (tokens[1:-2] != tokens[2:-1]).nonzero()[:, 0] + 1
    if not len(unlike):
        return True
    middle = int(unlike[len(unlike) // 2])
    tokens[[middle, middle + 1]] = tokens[[middle + 1, middle]]
    swapped = encoder.run(tokens, positions, torch.zeros_like(tokens)).activations
    units = [span.units(activations) for span, activations in zip(evaluation.spans, swapped, strict=True)]
    distances = _distances(evaluation.spans, [layer_units[slots] for layer_units in evaluation.units])
    return bool(_distances(evaluation.spans, units).max() > CERTIFICATE_MARGIN * distances.max())


def _distances(spans: Sequence[Span], units: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack(
        [span.distance(layer_units) for span, layer_units in zip(spans, units, strict=True)]
    ).amax(0)


def placed_records(draft: Draft, placement: Placement) -> list[Recovered]:
    """Without spans, a single record's confidence is its mean placement probability. Several get 0."""
    records = draft.records()
    rows = placement.rows_of(draft.tokens)
    confidence = float(placement.probs[rows, draft.positions].mean()) if len(records) == 1 else 0.0
    return [uncertified(draft.tokens[slots].tolist(), confidence) for slots in records]


def uncertified_records(evaluation: Evaluation, threshold: float) -> list[Recovered]:
    """Confidence is the share of a record's tokens that explain the gradient clearly better than rivals."""
    draft, margins, found = evaluation.draft, evaluation.scores - threshold, []
    for slots in draft.records():
        share = float((margins[slots[1:-1]] > 0).sum()) / max(1, len(slots) - 2)
        found.append(uncertified(draft.tokens[slots].tolist(), share))
    return found
