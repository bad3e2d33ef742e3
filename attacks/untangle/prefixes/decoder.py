"""The first layers of a decoder, run on the tokens that may follow a prefix."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from attacks.untangle.encoder import Attend, Encoder
from fedsim import Model, family_of

_SAMPLED_LENGTH = 32
_Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Prefix:
    """The start of one or more records, with each layer's keys and values."""

    tokens: tuple[int, ...] = ()
    keys: tuple[torch.Tensor, ...] = ()
    values: tuple[torch.Tensor, ...] = ()


class Decoder(Encoder):
    """Each norm comes before its block, so the embeddings enter the first layer as they are."""

    def __init__(self, model: Model, depth: int, outputs: bool = False) -> None:
        super().__init__(model, depth, outputs)
        family = family_of(model.config)
        following = range(1, len(self.layers) + 1) if self.outputs else ()
        self._norms = [model.get_submodule(family.layer(index).attention_norm) for index in following]

    def embed(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.words[tokens] + self._position_rows[positions]

    def as_inputs(self, embeddings: torch.Tensor) -> torch.Tensor:
        is_centred = isinstance(self.norm, nn.LayerNorm)
        return super().as_inputs(embeddings) if is_centred else embeddings * self.norm.weight

    def activations(self, inputs: torch.Tensor, attend: Attend) -> Iterator[torch.Tensor]:
        for depth, found in enumerate(super().activations(inputs, attend)):
            yield self._norms[depth](found) if self.outputs else found

    def in_random_records(self, tokens: torch.Tensor) -> list[torch.Tensor]:
        """Each layer's activations of each token. None stands first, where activations are far larger."""
        order, length = (
            torch.randperm(len(tokens), device=self.device),
            min(_SAMPLED_LENGTH, len(self.position_rows) - 1),
        )
        records = [
            torch.cat([tokens[order[-1 - place], None], tokens[part]])
            for place, part in enumerate(order.split(length))
        ]
        positions = torch.cat([torch.arange(len(each), device=self.device) for each in records])
        found = self.run(torch.cat(records), positions, (positions == 0).cumsum(0)).activations
        return [each[positions > 0][order.argsort()] for each in found]

    def following(
        self, prefix: Prefix, tokens: torch.Tensor, kept: list[_Pair] | None = None
    ) -> Iterator[torch.Tensor]:
        """Each layer's activations for each token as the next one. `kept` gets their keys and values."""
        positions = torch.full_like(tokens, len(prefix.tokens))
        earlier = torch.arange(len(prefix.tokens), device=tokens.device)

        def attend(depth: int, hidden: torch.Tensor) -> torch.Tensor:
            layer = self.layers[depth]
            queries, (keys, values) = layer.queries(hidden), layer.keys_and_values(hidden)
            if kept is not None:
                kept.append((keys, values))
            if not prefix.tokens:
                return values
            scores = layer.scores(queries, prefix.keys[depth], positions, earlier)
            weights = torch.cat([scores, layer.own_scores(queries, keys)[..., None]], -1).softmax(-1)
            return weights[..., :-1] @ prefix.values[depth] + weights[..., -1:] * values

        return self.activations(self.embed(tokens, positions), attend)

    def extended(self, prefix: Prefix, token: int) -> Prefix:
        kept: list[_Pair] = []
        list(self.following(prefix, torch.tensor([token], device=self.device), kept))
        keys, values = zip(*kept, strict=True)
        if prefix.tokens:
            keys = tuple(torch.cat(pair, 1) for pair in zip(prefix.keys, keys, strict=True))
            values = tuple(torch.cat(pair, 1) for pair in zip(prefix.values, values, strict=True))
        return Prefix((*prefix.tokens, token), keys, values)
