"""Exact places under dropout, without the embeddings' gradients.

While the batch has fewer tokens than the model is wide, the first layer's gradient spans its inputs as
dropout left them. A token stands at a position if some mask puts that input inside the span. Few entries are
dropped, so the mask can be found, by orthogonal approximate message passing (Ma and Ping, 2017).
"""

import math
from typing import NamedTuple

import torch

from attacks.untangle.encoder import TOKENS_AT_ONCE
from attacks.untangle.gradients import Gradients

_ITERATIONS, _DAMPING, _BALANCING_STEPS = 12, 0.2, 8
# With a smaller share of the width outside the span, the masks are not identifiable.
_MIN_OUTSIDE = 0.25
# An input with its true mask lies within 1e-3 of the span, and one at a wrong position beyond 3e-2.
_SPAN_TOLERANCE = 3e-3


class Occurrences(NamedTuple):
    rows: torch.Tensor
    positions: torch.Tensor
    # As dropout left them.
    inputs: torch.Tensor


def unmasked(gradients: Gradients, tokens: torch.Tensor, longest: int) -> Occurrences | None:
    """The occurrences whose masks can be found: most of a rare token's, and few of a frequent one's."""
    encoder, training = gradients.encoder, gradients.view.training
    readers, rate = list(filter(gradients.has, encoder.readers)), gradients.dropout_rate
    if not rate or training.steps > 1 or not gradients.is_clean(readers[0]):
        return None
    inside = gradients.inputs_of(readers, torch.zeros_like(encoder.norm_bias).double()).directions
    if len(inside) > (1 - _MIN_OUTSIDE) * inside.shape[1]:
        return None
    outside = torch.linalg.qr(inside.T, mode="complete").Q[:, len(inside) :]
    # Message passing assumes that all entries have equal leverage, so they are rescaled until they do.
    scale = torch.ones_like(outside[:, 0])
    for _ in range(_BALANCING_STEPS):
        shown = outside.norm(dim=1).clamp_min(1e-3)
        scale, outside = scale * shown, torch.linalg.qr(outside / shown[:, None]).Q
    scale, outside, found = (scale / scale.mean()).float(), outside.float(), []
    for cells in torch.arange(len(tokens) * longest, device=tokens.device).split(TOKENS_AT_ONCE):
        rows, positions = cells // longest, cells % longest
        inputs = encoder.embed(tokens[rows], positions)
        kept = _dropped(inputs * scale, outside, rate) < 0.5
        left = inputs * kept * scale
        fits = ((left @ outside).norm(dim=1) < _SPAN_TOLERANCE * left.norm(dim=1)) & (
            kept.float().mean(1) > 1 - 2 * rate
        )
        found.append((rows[fits], positions[fits], (inputs * kept)[fits] / (1 - rate)))
    return Occurrences(*map(torch.cat, zip(*found, strict=True)))


def _dropped(inputs: torch.Tensor, outside: torch.Tensor, rate: float) -> torch.Tensor:
    """How likely each entry is to have been dropped."""
    share, squares, lost = outside.shape[1] / len(outside), inputs.square(), rate * inputs
    for _ in range(_ITERATIONS):
        residual = (inputs - lost) @ outside
        variance = residual.square().mean(1, keepdim=True) * (1 / share - 1) + 1e-8
        seen = lost + residual @ outside.T / share
        probs = ((seen * inputs - squares / 2) / variance + math.log(rate / (1 - rate))).sigmoid()
        onsager = ((probs * (1 - probs) * squares).mean(1, keepdim=True) / variance).clamp_max(0.9)
        lost = ((probs * inputs - onsager * seen) / (1 - onsager)).lerp(lost, _DAMPING)
    return probs
