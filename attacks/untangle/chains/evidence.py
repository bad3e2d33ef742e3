"""What the spans say about each slot's neighbours.

A soft table says which slot follows which, and its powers which stands two or three further on. They weight
the attention at each offset. The gradient of the spans' residual then shows which other neighbour would help.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from attacks.untangle.encoder import Encoder
from attacks.untangle.fit import Fit
from attacks.untangle.spans import Span

NEAR = 3
# The offset that is assumed between tokens whose distance is not known.
_FAR = 14
# Evidence on slots that lie further apart counts less, up to 2 ** _DOUBLINGS on each side of a link.
_FAR_WEIGHT, _DOUBLINGS = 0.1, 4
# Relative to a token's logit for itself.
_MAX_LOGIT = 30.0


class Context(NamedTuple):
    """Tables have a row and a column for each slot."""

    # How likely the column's slot is to come right after the row's.
    follows: torch.Tensor
    # The weight of a pair that is not near: at the distance of their `positions`, and at an unknown one.
    placed: torch.Tensor
    unplaced: torch.Tensor
    positions: torch.Tensor


class Evidence(NamedTuple):
    # The evidence that the column's slot follows the row's.
    links: torch.Tensor
    # How much the residual would grow without each slot.
    leave_one_out: torch.Tensor
    # The first layer's unit vectors, with those of certified records.
    units: torch.Tensor


class _Attention(NamedTuple):
    # For each offset, the share of a query's attention that each key would take there.
    shares: dict[int, torch.Tensor]
    values: torch.Tensor
    output: torch.Tensor


def gather(
    encoder: Encoder, spans: Sequence[Span], tokens: torch.Tensor, context: Context, ridge: float
) -> Evidence:
    powers = {1: context.follows}
    for offset in range(2, NEAR + 1):
        powers[offset] = powers[offset - 1] @ context.follows
    weights = {**powers, **{-offset: table.T for offset, table in powers.items()}}
    weights |= dict.fromkeys((_FAR, -_FAR), context.unplaced / 2)
    layers: list[_Attention] = []

    def attend(depth: int, hidden: torch.Tensor) -> torch.Tensor:
        layers.append(_attend(encoder, depth, hidden, weights, context))
        return layers[-1].output

    with torch.enable_grad():
        activations = encoder.activations(encoder.embed(tokens, torch.zeros_like(tokens)), attend)
        units = [span.units(layer) for span, layer in zip(spans, activations, strict=True)]
    fits = [Fit(span, layer.detach(), ridge) for span, layer in zip(spans, units, strict=True)]
    grads = torch.autograd.grad(units, [layer.output for layer in layers], [fit.grad() for fit in fits])
    gains = {offset: torch.zeros_like(context.follows) for offset in weights}
    for grad, (shares, values, output) in zip(grads, layers, strict=True):
        moved = (grad * output.detach()).sum(-1, keepdim=True) - grad @ values.mT
        for offset, share in shares.items():
            gains[offset] += share.mul_(moved).sum(0)
    near = _along_chains({offset: gains[offset] + gains[-offset].T for offset in powers}, powers)
    return Evidence(
        near + _FAR_WEIGHT * _across(gains[_FAR] + gains[-_FAR].T, context.follows),
        torch.stack([fit.leave_one_out() for fit in fits]).mean(0),
        fits[0].units,
    )


def _attend(
    encoder: Encoder, depth: int, hidden: torch.Tensor, weights: dict[int, torch.Tensor], context: Context
) -> _Attention:
    layer, here = encoder.layers[depth], torch.zeros_like(context.positions)
    queries, (keys, values) = layer.queries(hidden).detach(), layer.keys_and_values(hidden)
    keys = keys.detach()
    self_scores = layer.own_scores(queries, keys)[..., None]

    def odds(query_positions: torch.Tensor, key_positions: torch.Tensor) -> torch.Tensor:
        scores = layer.scores(queries, keys, query_positions, key_positions)
        return scores.sub_(self_scores).clamp_(-_MAX_LOGIT, _MAX_LOGIT).exp_()

    at_offsets = {offset: odds(here, here + offset) for offset in weights}
    attention = odds(context.positions, context.positions).mul_(context.placed)
    for offset, weight in weights.items():
        attention.addcmul_(at_offsets[offset], weight)
    attention.diagonal(dim1=1, dim2=2).add_(1)
    total = attention.sum(-1, keepdim=True)
    output = attention.div_(total) @ values
    shares = {offset: table.div_(table + total) for offset, table in at_offsets.items()}
    return _Attention(shares, values.detach(), output if output.requires_grad else output.requires_grad_())


def _along_chains(gains: dict[int, torch.Tensor], powers: dict[int, torch.Tensor]) -> torch.Tensor:
    """A link also brings the slots before it near to those after it."""
    total = torch.zeros_like(gains[1])
    for offset, gain in gains.items():
        for before in range(offset):
            term, after = powers[before].T @ gain if before else gain, offset - 1 - before
            total += term @ powers[after].T if after else term
    return total


def _across(gains: torch.Tensor, follows: torch.Tensor) -> torch.Tensor:
    """A link also puts the slots well before it into one record with those well after it."""
    leads_to, jump = torch.eye(len(follows), device=follows.device), follows
    for _ in range(_DOUBLINGS):
        leads_to, jump = leads_to + leads_to @ jump, jump @ jump
    return leads_to.T @ gains @ leads_to.T
