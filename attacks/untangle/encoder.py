"""The first layers of an encoder, run on a flat list of tokens whose records are not known yet."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from fedsim import NotApplicable
from fedsim.models import Model
from fedsim.models.adapters import embedding_table
from fedsim.models.families import family_of


class Layer(NamedTuple):
    """The modules at a family's `Layer` paths."""

    query: nn.Module
    key: nn.Module
    value: nn.Module
    attention_output: nn.Module
    attention_norm: nn.Module
    expand: nn.Module
    activation: Callable[[torch.Tensor], torch.Tensor]
    contract: nn.Module
    output_norm: nn.Module


_QUERIES_AT_ONCE = 512


@dataclass(frozen=True)
class Pass:
    """One entry a layer. Keys and values have the axes (head, token, width)."""

    activations: list[torch.Tensor]
    keys: list[torch.Tensor]
    values: list[torch.Tensor]


class Encoder:
    def __init__(self, model: Model, depth: int) -> None:
        config, family = model.requires_grad_(False).config, family_of(model.config)
        if not family.computes_like_bert or not family.positions or getattr(config, "is_decoder", False):
            raise NotApplicable(
                f"untangle needs an encoder that computes as BERT does, and this is {config.model_type}. "
                "Try lamp."
            )
        # Only labelled tokens leave a trace in the last layer.
        self.layers = [
            Layer(**{part: model.get_submodule(path) for part, path in family.layer(index)._asdict().items()})
            for index in range(max(1, min(depth, config.num_hidden_layers - 1)))
        ]
        self.heads, self.device = config.num_attention_heads, model.device
        self.norm: nn.LayerNorm = family.module(model, family.embedding_norm)
        self.dropout_rate: float = family.module(model, family.embedding_dropout).p
        self.words = embedding_table(family.module(model, family.words))
        self.first_position = family.first_position(model)
        # What is added to a word at each position.
        self.position_rows = embedding_table(family.module(model, family.positions))[
            self.first_position :
        ].double()
        if family.token_types:
            self.position_rows = (
                self.position_rows + embedding_table(family.module(model, family.token_types))[0]
            )
        self._position_rows = self.position_rows.float()
        self._names = {module: name for name, module in model.named_modules()}

    def name_of(self, module: nn.Module) -> str:
        return self._names[module]

    def embed(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.norm(self.words[tokens] + self._position_rows[positions])

    def as_inputs(self, embeddings: torch.Tensor) -> torch.Tensor:
        """What embeddings add to the first layer's input, apart from one factor for each token."""
        return (embeddings - embeddings.mean(1, keepdim=True)) * self.norm.weight

    def run(
        self, inputs: torch.Tensor, log_affinity: torch.Tensor, as_seen: torch.Tensor | None = None
    ) -> Pass:
        """Token n attends to token m in proportion to their affinity: 1 within a record, and else 0.

        `as_seen` stands in for `inputs` in the first keys and values, so that it can have its own gradient.
        """
        found = Pass([], [], [])

        def attend(depth: int, hidden: torch.Tensor) -> torch.Tensor:
            layer, seen = self.layers[depth], hidden if depth or as_seen is None else as_seen
            found.keys.append(self._split(layer.key(seen)))
            found.values.append(self._split(layer.value(seen)))
            scores = torch.baddbmm(log_affinity, self._queries(layer, hidden), found.keys[-1].mT)
            return scores.softmax(-1) @ found.values[-1]

        found.activations.extend(self._activations(inputs, attend))
        return found

    def try_out(
        self, inputs: torch.Tensor, log_affinity: torch.Tensor, rows: torch.Tensor, among: Pass
    ) -> Iterator[list[torch.Tensor]]:
        """The activations of extra tokens, a part at a time. Each sees itself and its row of the affinity."""
        for part, own_rows in zip(inputs.split(_QUERIES_AT_ONCE), rows.split(_QUERIES_AT_ONCE), strict=True):
            yield self._try_part(part, log_affinity[own_rows], among)

    def _try_part(self, inputs: torch.Tensor, log_affinity: torch.Tensor, among: Pass) -> list[torch.Tensor]:
        def attend(depth: int, hidden: torch.Tensor) -> torch.Tensor:
            layer = self.layers[depth]
            queries = self._queries(layer, hidden)
            own = (queries * self._split(layer.key(hidden))).sum(-1, keepdim=True)
            others = torch.baddbmm(log_affinity, queries, among.keys[depth].mT)
            weights = torch.cat([others, own], -1).softmax(-1)
            mixed = weights[..., :-1] @ among.values[depth]
            return mixed + weights[..., -1:] * self._split(layer.value(hidden))

        return list(self._activations(inputs, attend))

    def _activations(
        self, hidden: torch.Tensor, attend: Callable[[int, torch.Tensor], torch.Tensor]
    ) -> Iterator[torch.Tensor]:
        for index, layer in enumerate(self.layers):
            attended = attend(index, hidden).transpose(0, 1).flatten(1)
            hidden = layer.attention_norm(hidden + layer.attention_output(attended))
            activations = layer.activation(layer.expand(hidden))
            yield activations
            if index + 1 < len(self.layers):
                hidden = layer.output_norm(hidden + layer.contract(activations))

    def _split(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.unflatten(1, (self.heads, -1)).transpose(0, 1)

    def _queries(self, layer: Layer, hidden: torch.Tensor) -> torch.Tensor:
        queries = self._split(layer.query(hidden))
        return queries * queries.shape[-1] ** -0.5
