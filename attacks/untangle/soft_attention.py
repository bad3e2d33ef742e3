"""Attention among slots whose records are uncertain, and what its gradient says about each pair."""

import torch
import torch.nn.functional as F
from torch.autograd.function import FunctionCtx

from fedsim import Block

# Entries of the tables that are worked on at once. They then stay in the processor's cache.
_AT_ONCE = 1 << 20
_TINY = 1e-20


class SoftAttention:
    """A record has one slot at each position, so a key competes with other positions, never with its own.

    A plain softmax over all slots would let a position's few largest logits suppress its other keys.
    """

    def __init__(self, layer: Block, positions: torch.Tensor, affinity: torch.Tensor) -> None:
        self._layer, self._positions, self._affinity = layer, positions, affinity
        self._rows = max(8, _AT_ONCE // layer.heads // len(positions))
        # For some queries at a time: the share of attention that each key would take if it were in the
        # query's record, and the sum of those shares under the affinity.
        self._parts: list[tuple[slice, torch.Tensor, torch.Tensor]] = []
        # Set by the backward pass: how far the loss would fall with each pair joined, and the change of
        # each slot's values that would lower the other slots' loss.
        self.gains = self.value_descent = affinity[:0]

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        keys, values = self._layer.keys_and_values(hidden)
        queries = self._layer.queries(hidden.detach())
        return _Mix.apply(
            values if values.requires_grad else values.requires_grad_(), queries, keys.detach(), self
        )

    def forward(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        positions, keys, outputs = self._positions, keys.contiguous(), []
        columns = F.one_hot(positions).to(values)
        for start in range(0, len(positions), self._rows):
            rows = slice(start, start + self._rows)
            odds = self._layer.scores(queries[:, rows], keys, positions[rows], positions).softmax(-1)
            # Denormal numbers would slow the products down.
            odds.clamp_min_(_TINY)
            by_position = (odds * self._affinity[rows]) @ columns
            elsewhere = (by_position.sum(-1, keepdim=True) * (1 + 1e-6) - by_position).clamp_min(_TINY)
            shares = odds.div_((elsewhere @ columns.T).add_(odds))
            weights = shares * self._affinity[rows]
            total = weights.sum(-1, keepdim=True).clamp_min(_TINY)
            outputs.append(weights @ values / total)
            self._parts.append((rows, shares, total))
        return torch.cat(outputs, 1)

    def backward(self, grad: torch.Tensor, values: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        """The gradient of the values. That of the queries and keys is left out: it adds little."""
        by_value, from_self = torch.zeros_like(values), torch.empty_like(values)
        present, gains = (grad * output).sum(-1, keepdim=True), []
        for rows, shares, total in self._parts:
            moved = torch.baddbmm(present[:, rows], grad[:, rows], values.mT, alpha=-1)
            gains.append(moved.mul_(shares).sum(0))
            weights, scaled = shares.mul_(self._affinity[rows]), grad[:, rows] / total
            by_value.baddbmm_(weights.mT, scaled)
            from_self[:, rows] = weights[..., rows].diagonal(dim1=1, dim2=2)[..., None] * scaled
        self._parts.clear()
        self.gains, self.value_descent = torch.cat(gains), (from_self - by_value).transpose(0, 1).flatten(1)
        return by_value


class _Saved(FunctionCtx):
    attention: SoftAttention
    saved_tensors: tuple[torch.Tensor, torch.Tensor]


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Saved, values: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor, attention: SoftAttention
    ) -> torch.Tensor:
        values = values.contiguous()
        output = attention.forward(queries, keys, values)
        ctx.attention = attention
        ctx.save_for_backward(values, output)
        return output

    @staticmethod
    def backward(ctx: _Saved, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return ctx.attention.backward(grad.contiguous(), *ctx.saved_tensors), None, None, None
