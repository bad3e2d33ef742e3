"""The first layers of an encoder, run on a flat list of tokens whose records are not known yet."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from fedsim import NotApplicable
from fedsim.models import Model
from fedsim.models.adapters import embedding_table
from fedsim.models.families import Block, family_of

_QUERIES_AT_ONCE = 512

# From a layer's depth and its input to its attention's output, with the axes (head, token, width).
Attend = Callable[[int, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Pass:
    """One entry a layer."""

    activations: list[torch.Tensor]
    keys: list[torch.Tensor]
    values: list[torch.Tensor]
    positions: torch.Tensor


class Encoder:
    def __init__(self, model: Model, depth: int) -> None:
        config, family = model.requires_grad_(False).config, family_of(model.config)
        if not family.block or not family.plain_layers(model) or getattr(config, "is_decoder", False):
            raise NotApplicable(
                f"untangle does not know how the layers of this {config.model_type} model compute. Try lamp."
            )
        # Only labelled tokens leave a trace in the last layer.
        depth = max(1, min(depth, config.num_hidden_layers - 1, family.plain_layers(model)))
        self.layers: list[Block] = [family.block(family, model, index) for index in range(depth)]
        self.width, self.device, self.shares_layers = config.hidden_size, model.device, family.shares_layers

        def part(path: str | None) -> nn.Module | None:
            return family.module(model, path) if path and family.has_module(model, path) else None

        self.norm: nn.LayerNorm = family.module(model, family.embedding_norm)
        self.dropout_rate: float = family.module(model, family.embedding_dropout).p
        self.words = embedding_table(family.module(model, family.words))
        self.norm_bias = (
            self.words.new_zeros(self.words.shape[1]) if self.norm.bias is None else self.norm.bias
        )
        self._projection, first = part(family.embedding_projection), self.layers[0]
        # The linear layers whose inputs are the normalised embeddings.
        self.readers = [self._projection] if self._projection else first.readers
        self.first_position = family.first_position(model)
        positions, types = part(family.positions), part(family.token_types)
        self.has_positions = positions is not None
        # What is added to a word at each position.
        self.position_rows = (
            embedding_table(positions)[self.first_position :].double()
            if positions
            else self.norm_bias.new_zeros(family.longest_input(model), len(self.norm_bias)).double()
        )
        if types:
            self.position_rows = self.position_rows + embedding_table(types)[0]
        self._position_rows = self.position_rows.float()
        self._names = {module: name for name, module in model.named_modules()}

    def first_layer(self) -> "Encoder":
        first = copy.copy(self)
        first.layers = self.layers[:1]
        return first

    def name_of(self, module: nn.Module) -> str:
        return self._names[module]

    def embed(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.norm(self.words[tokens] + self._position_rows[positions if self.has_positions else 0])

    def as_inputs(self, embeddings: torch.Tensor) -> torch.Tensor:
        """What embeddings add to the first layer's input, apart from one factor for each token."""
        return (embeddings - embeddings.mean(1, keepdim=True)) * self.norm.weight

    def run(
        self,
        inputs: torch.Tensor,
        positions: torch.Tensor,
        log_affinity: torch.Tensor,
        as_seen: torch.Tensor | None = None,
    ) -> Pass:
        """Token n attends to token m in proportion to their affinity: 1 within a record, and else 0.

        `as_seen` stands in for `inputs` in the first keys and values, so that it can have its own gradient.
        """
        found = Pass([], [], [], positions)

        def attend(depth: int, hidden: torch.Tensor) -> torch.Tensor:
            layer = self.layers[depth]
            keys, values = layer.keys_and_values(
                hidden if depth or as_seen is None else self._widened(as_seen)
            )
            found.keys.append(keys)
            found.values.append(values)
            scores = layer.scores(layer.queries(hidden), keys, positions, positions) + log_affinity
            return scores.softmax(-1) @ values

        found.activations.extend(self.activations(inputs, attend))
        return found

    def try_out(
        self, inputs: torch.Tensor, log_affinity: torch.Tensor, rows: torch.Tensor, among: Pass
    ) -> Iterator[list[torch.Tensor]]:
        """The activations of extra tokens, a part at a time. Each sees itself and its row of the affinity."""
        for part, own in zip(inputs.split(_QUERIES_AT_ONCE), rows.split(_QUERIES_AT_ONCE), strict=True):
            yield self._try_part(part, among.positions[own], log_affinity[own], among)

    def _try_part(
        self, inputs: torch.Tensor, positions: torch.Tensor, log_affinity: torch.Tensor, among: Pass
    ) -> list[torch.Tensor]:
        def attend(depth: int, hidden: torch.Tensor) -> torch.Tensor:
            layer = self.layers[depth]
            queries, (keys, values) = layer.queries(hidden), layer.keys_and_values(hidden)
            others = layer.scores(queries, among.keys[depth], positions, among.positions).add_(log_affinity)
            weights = torch.cat([others, layer.own_scores(queries, keys)[..., None]], -1).softmax(-1)
            return weights[..., :-1] @ among.values[depth] + weights[..., -1:] * values

        return list(self.activations(inputs, attend))

    def activations(self, inputs: torch.Tensor, attend: Attend) -> Iterator[torch.Tensor]:
        hidden = self._widened(inputs)
        for depth, layer in enumerate(self.layers):
            hidden, activations = layer.feed_forward(hidden, attend(depth, hidden).transpose(0, 1).flatten(1))
            yield activations
            if depth + 1 < len(self.layers):
                hidden = layer.output(hidden, activations)

    def _widened(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._projection(inputs) if self._projection else inputs
