"""Reading the spans of the first layers off an update."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from attacks._engine.lengths import SHORTEST
from attacks.untangle.draft import Draft, SpecialTokens, first_draft
from attacks.untangle.encoder import Encoder
from attacks.untangle.gradients import Gradients
from attacks.untangle.placement import Placement
from attacks.untangle.spans import Span

_TYPICAL_TOKENS = 1500
_TOKENS_AT_ONCE = 512
_AGREEMENT = 0.97


def read_spans(
    gradients: Gradients, encoder: Encoder, placement: Placement, special: SpecialTokens
) -> list[Span]:
    """Empty where some feed-forward gradient was not sent, or does not stand above its noise."""
    if not all(gradients.has(layer.contract) for layer in encoder.layers):
        return []
    longest = placement.longest
    passes, tokens = [], 0
    while tokens < _TYPICAL_TOKENS:
        draft = _made_up(placement, special, max(1, _TOKENS_AT_ONCE // longest))
        inputs = encoder.embed(draft.tokens, draft.positions)
        passes.append(encoder.run(inputs, draft.same_record().log()).activations)
        tokens += draft.size
    spans = [
        Span(gradients, layer.contract, torch.cat(typical))
        for layer, typical in zip(encoder.layers, zip(*passes, strict=True), strict=True)
    ]
    return spans if all(len(span.basis) for span in spans) else []


def token_count(spans: Sequence[Span], encoder: Encoder, records: int) -> int | None:
    """The spans' rank, if that is the number of tokens: all agree, and few directions are near the noise."""
    rank = max((len(span.basis) for span in spans), default=0)
    clear = all(span.energy > _AGREEMENT * rank for span in spans)
    return rank if clear and SHORTEST * records <= rank < encoder.words.shape[1] - 2 else None


def _made_up(placement: Placement, special: SpecialTokens, records: int) -> Draft:
    """Records drawn from the placement, with enough chance that every token and position mix."""
    probs = placement.probs + placement.probs.mean(1, keepdim=True) + 1e-4
    drawn = replace(
        placement,
        probs=probs / torch.empty_like(probs).exponential_(),
        exact=torch.zeros_like(placement.exact),
    )
    return first_draft(drawn, special, [records] * placement.longest)
