"""One transformer layer, run on a flat list of tokens, for attacks that decide what each token attends to."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fedsim.models import Model

if TYPE_CHECKING:
    from fedsim.models.families._base import Family


class Block:
    """One transformer layer's arithmetic, on a flat list of tokens.

    This class has BERT's. Queries, keys and values have the axes (head, token, width).

    Args:
        family, model, index: Which layer.
    """

    query: nn.Module
    key: nn.Module
    value: nn.Module
    attention_output: nn.Module
    attention_norm: nn.Module
    expand: nn.Module
    activation: Callable[[Tensor], Tensor]
    contract: nn.Linear
    output_norm: nn.Module

    def __init__(self, family: "Family", model: Model, index: int) -> None:
        self.heads: int = model.config.num_attention_heads
        self._is_causal = family.is_causal
        for part, path in family.layer(index)._asdict().items():
            setattr(self, part, model.get_submodule(path))

    @property
    def readers(self) -> list[nn.Module]:
        """The linear layers that are given the layer's input, and nothing else."""
        return list(dict.fromkeys((self.query, self.key, self.value)))

    def queries(self, hidden: Tensor) -> Tensor:
        return self.split(self.query(hidden))

    def keys_and_values(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.split(self.key(hidden)), self.split(self.value(hidden))

    def scores(self, queries: Tensor, keys: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """Attention's logits, with the axes (head, query, key). Positions count from 0."""
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        return (
            scores.masked_fill(key_positions > query_positions[:, None], -torch.inf)
            if self._is_causal
            else scores
        )

    def own_scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Each token's logit for itself."""
        return (queries * keys).sum(-1) * queries.shape[-1] ** -0.5

    def feed_forward(self, hidden: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """The state after attention, and the activations that `contract` reads."""
        hidden = self.attention_norm(hidden + self.attention_output(attended))
        return hidden, self.activation(self.expand(hidden))

    def output(self, hidden: Tensor, activations: Tensor) -> Tensor:
        return self.output_norm(hidden + self.contract(activations))

    def split(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (self.heads, -1)).transpose(0, 1)


class PreNormBlock(Block):
    """Each norm comes before its block. This class has GPT-2's arithmetic."""

    _projected: tuple[Tensor, list[Tensor]] | None = None

    def project(self, normed: Tensor) -> list[Tensor]:
        """The queries, keys and values."""
        return list(map(self.split, self.query(normed).chunk(3, -1)))

    def activations(self, normed: Tensor) -> Tensor:
        return self.activation(self.expand(normed))

    def queries(self, hidden: Tensor) -> Tensor:
        return self._once(hidden)[0]

    def keys_and_values(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        _, keys, values = self._once(hidden)
        return keys, values

    def feed_forward(self, hidden: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden + self.attention_output(attended)
        return hidden, self.activations(self.output_norm(hidden))

    def output(self, hidden: Tensor, activations: Tensor) -> Tensor:
        return hidden + self.contract(activations)

    def _once(self, hidden: Tensor) -> list[Tensor]:
        """One product serves both callers."""
        if self._projected is None or self._projected[0] is not hidden:
            self._projected = hidden, self.project(self.attention_norm(hidden))
        return self._projected[1]


def rotated(rows: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """Queries or keys at their rotary positions (Su et al., 2021)."""
    first, second = rows.chunk(2, -1)
    return rows * cosines + torch.cat([-second, first], -1) * sines
