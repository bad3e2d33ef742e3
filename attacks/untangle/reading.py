"""Reading the spans of the first layers off an update."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from attacks._engine.lengths import SHORTEST
from attacks.untangle.draft import SpecialTokens, first_draft
from attacks.untangle.encoder import Encoder
from attacks.untangle.gradients import Gradients
from attacks.untangle.placement import Placement
from attacks.untangle.spans import Span

_TYPICAL_TOKENS = 1500
_TOKENS_AT_ONCE = 512
_AGREEMENT = 0.97

# Gives each layer's activations for some records that are like the batch's.
MakeUp = Callable[[], list[torch.Tensor]]


def read_spans(gradients: Gradients, encoder: Encoder, make_up: MakeUp) -> list[Span]:
    """Empty where some feed-forward gradient was not sent, or does not stand above its noise."""
    if not all(gradients.has(layer.contract) for layer in encoder.layers):
        return []
    passes: list[list[torch.Tensor]] = []
    while sum(len(each[0]) for each in passes) < _TYPICAL_TOKENS:
        passes.append(make_up())
    spans = [
        Span(gradients, layer.contract, torch.cat(typical))
        for layer, typical in zip(encoder.layers, zip(*passes, strict=True), strict=True)
    ]
    return spans if all(len(span.basis) for span in spans) else []


def token_count(spans: Sequence[Span], encoder: Encoder, records: int) -> int | None:
    """The spans' rank, if that is the number of tokens: all agree, and few directions are near the noise."""
    rank = max((len(span.basis) for span in spans), default=0)
    clear = all(span.energy > _AGREEMENT * rank for span in spans)
    return (
        rank
        if clear and SHORTEST * records <= rank < encoder.width - 2 and not encoder.shares_layers
        else None
    )


def from_placement(encoder: Encoder, placement: Placement, special: SpecialTokens) -> list[torch.Tensor]:
    """Records drawn from the placement, with enough chance that every token and position mix."""
    probs = placement.probs + placement.probs.mean(1, keepdim=True) + 1e-4
    drawn = replace(
        placement,
        probs=probs / torch.empty_like(probs).exponential_(),
        exact=torch.zeros_like(placement.exact),
    )
    draft = first_draft(drawn, special, [max(1, _TOKENS_AT_ONCE // placement.longest)] * placement.longest)
    inputs = encoder.embed(draft.tokens, draft.positions)
    return encoder.run(inputs, draft.positions, draft.same_record().log()).activations
