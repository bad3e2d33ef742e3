"""Reading the spans of the first layers off an update."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from attacks._engine.lengths import SHORTEST
from attacks.untangle.draft import SpecialTokens, first_draft
from attacks.untangle.encoder import TOKENS_AT_ONCE, Encoder
from attacks.untangle.gradients import Gradients
from attacks.untangle.placement import Placement
from attacks.untangle.spans import DistortedSpan, Span

_TYPICAL_TOKENS = 1500
_SAMPLED_LENGTH = 40
_AGREEMENT = 0.97

# Gives each layer's activations for some records that are like the batch's.
ActivationSampler = Callable[[], list[torch.Tensor]]


def read_spans(
    gradients: Gradients, encoder: Encoder, sample: ActivationSampler, tokens: int = 0
) -> list[Span]:
    """Empty where some layer's gradient was not sent, or does not stand above its noise.

    `tokens` is about the number of the batch's.
    """
    is_empty = any(
        gradients.has(layers[0]) and not gradients.stacked(layers).any() for layers in encoder.span_layers
    )
    if is_empty or not gradients.shows_activations():
        return []
    passes: list[list[torch.Tensor]] = []
    while sum(len(activations[0]) for activations in passes) < max(_TYPICAL_TOKENS, 3 * tokens):
        passes.append(sample())
    spans = [
        (DistortedSpan if gradients.has(layers[0]) and gradients.is_distorted(layers[0]) else Span)(
            gradients, layers, torch.cat(typical)
        )
        for layers, typical in zip(encoder.span_layers, zip(*passes, strict=True), strict=True)
    ]
    return spans if all(len(span.basis) for span in spans) else []


class TokenCount(NamedTuple):
    """What the spans' rank says of the number of tokens."""

    minimum: int = 0
    is_exact: bool = False

    @property
    def total(self) -> int | None:
        return self.minimum if self.is_exact else None


def token_count(spans: Sequence[Span], encoder: Encoder, records: int) -> TokenCount:
    """The rank counts tokens if all spans agree, and few directions are near the noise."""
    rank = max((len(span.basis) for span in spans), default=0)
    clear = all(span.energy > _AGREEMENT * rank for span in spans)
    if not clear or rank < SHORTEST * records or encoder.shares_layers or encoder.outputs:
        return TokenCount()
    return TokenCount(rank, is_exact=rank < encoder.width - 2)


def sample_activations(encoder: Encoder, placement: Placement, special: SpecialTokens) -> list[torch.Tensor]:
    """The activations of random records, drawn from the smoothed placement."""
    probs = placement.probs + placement.probs.mean(1, keepdim=True) + 1e-4
    drawn = replace(
        placement,
        probs=probs / torch.empty_like(probs).exponential_(),
        exact=torch.zeros_like(placement.exact),
    )
    draft = first_draft(drawn, special, [max(1, TOKENS_AT_ONCE // placement.longest)] * placement.longest)
    return encoder.run(draft.tokens, draft.positions, draft.owners).activations


def typical_values(encoder: Encoder, tokens: torch.Tensor) -> torch.Tensor:
    """Each token's attention values in a random record, less the mean, with the layers side by side."""
    order, slots = (
        torch.randperm(len(tokens), device=tokens.device),
        torch.arange(len(tokens), device=tokens.device),
    )
    length = min(_SAMPLED_LENGTH, len(encoder.position_rows) - 1)
    values = encoder.run(tokens[order], slots % length + 1, slots // length).values
    rows = torch.cat([layer.transpose(0, 1).flatten(1) for layer in values], 1)[order.argsort()]
    return rows - rows.mean(0)
