"""Reading the spans of the first layers off an update."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from attacks._engine.lengths import SHORTEST
from attacks.untangle.draft import SpecialTokens, first_draft
from attacks.untangle.encoder import Encoder
from attacks.untangle.gradients import Gradients
from attacks.untangle.placement import Placement
from attacks.untangle.spans import DistortedSpan, Span

_TYPICAL_TOKENS = 1500
_TOKENS_AT_ONCE = 512
_MADE_UP_LENGTH = 40
_AGREEMENT = 0.97

# Gives each layer's activations for some records that are like the batch's.
MakeUp = Callable[[], list[torch.Tensor]]


def read_spans(gradients: Gradients, encoder: Encoder, make_up: MakeUp, tokens: int = 0) -> list[Span]:
    """Empty where some layer's gradient was not sent, or does not stand above its noise.

    `tokens` is about the number of the batch's.
    """
    is_empty = any(gradients.has(own[0]) and not gradients.stacked(own).any() for own in encoder.watchers)
    if is_empty or not gradients.shows_activations():
        return []
    passes: list[list[torch.Tensor]] = []
    while sum(len(each[0]) for each in passes) < max(_TYPICAL_TOKENS, 3 * tokens):
        passes.append(make_up())
    spans = [
        (DistortedSpan if gradients.has(layers[0]) and gradients.is_distorted(layers[0]) else Span)(
            gradients, layers, torch.cat(typical)
        )
        for layers, typical in zip(encoder.watchers, zip(*passes, strict=True), strict=True)
    ]
    return spans if all(len(span.basis) for span in spans) else []


class TokenCount(NamedTuple):
    """What the spans' rank says of the number of tokens."""

    fewest: int = 0
    is_exact: bool = False

    @property
    def total(self) -> int | None:
        return self.fewest if self.is_exact else None


def token_count(spans: Sequence[Span], encoder: Encoder, records: int) -> TokenCount:
    """The rank counts tokens if all spans agree, and few directions are near the noise."""
    rank = max((len(span.basis) for span in spans), default=0)
    clear = all(span.energy > _AGREEMENT * rank for span in spans)
    if not clear or rank < SHORTEST * records or encoder.shares_layers or encoder.outputs:
        return TokenCount()
    return TokenCount(rank, is_exact=rank < encoder.width - 2)


def from_placement(encoder: Encoder, placement: Placement, special: SpecialTokens) -> list[torch.Tensor]:
    """Records drawn from the placement, with enough chance that every token and position mix."""
    probs = placement.probs + placement.probs.mean(1, keepdim=True) + 1e-4
    drawn = replace(
        placement,
        probs=probs / torch.empty_like(probs).exponential_(),
        exact=torch.zeros_like(placement.exact),
    )
    draft = first_draft(drawn, special, [max(1, _TOKENS_AT_ONCE // placement.longest)] * placement.longest)
    return encoder.run(draft.tokens, draft.positions, draft.owners).activations


def typical_values(encoder: Encoder, tokens: torch.Tensor) -> torch.Tensor:
    """Each token's attention values in a made-up record, less the mean, with the layers side by side."""
    order, slots = (
        torch.randperm(len(tokens), device=tokens.device),
        torch.arange(len(tokens), device=tokens.device),
    )
    length = min(_MADE_UP_LENGTH, len(encoder.position_rows) - 1)
    values = encoder.run(tokens[order], slots % length + 1, slots // length).values
    rows = torch.cat([each.transpose(0, 1).flatten(1) for each in values], 1)[order.argsort()]
    return rows - rows.mean(0)
