"""The first layers of an encoder, run on a flat list of tokens whose records are not known yet."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import nn

from attacks._engine.lora import embedding_table
from attacks._engine.matmul import fix_linear_layers
from fedsim import Block, Model, NotApplicable, family_of

# Bounds the memory of one pass through the layers.
TOKENS_AT_ONCE = 512
# For memory, where a model has no table of positions.
_MOST_POSITIONS = 8192

# From a layer's depth and its input to its attention's output, with the axes (head, token, width).
Attend = Callable[[int, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Pass:
    """Lists have one entry a layer."""

    activations: list[torch.Tensor]
    keys: list[torch.Tensor]
    values: list[torch.Tensor]
    positions: torch.Tensor
    owners: torch.Tensor


class Encoder:
    def __init__(self, model: Model, depth: int, outputs: bool = False) -> None:
        """A layer's activations are its feed-forward block's, or with `outputs` what the next layer reads."""
        config, family = model.requires_grad_(False).config, family_of(model.config)
        if not family.block or not family.plain_layers(model) or getattr(config, "is_decoder", False):
            raise NotApplicable(
                f"untangle does not know how the layers of this {config.model_type} model compute. Try lamp."
            )
        fix_linear_layers(model)
        # The last layer is skipped: only labelled tokens have a gradient there.
        depth = max(1, min(depth, config.num_hidden_layers - 1, family.plain_layers(model)))
        self.layers: list[Block] = [family.block(family, model, index) for index in range(depth)]
        outputs = outputs and config.num_hidden_layers > 1
        # For each layer, the linear layers whose gradients span its activations.
        self.span_layers: list[list[nn.Module]] = [
            family.block(family, model, index + 1).readers if outputs else [layer.contract]
            for index, layer in enumerate(self.layers)
        ]
        self.outputs = outputs
        self.width, self.device, self.shares_layers = config.hidden_size, model.device, family.shares_layers

        def part(path: str | None) -> nn.Module | None:
            return family.module(model, path) if path and family.has_module(model, path) else None

        self.norm = cast(nn.LayerNorm, family.module(model, family.embedding_norm))
        self.dropout_rate: float = getattr(part(family.embedding_dropout), "p", 0.0)
        self.words = embedding_table(family.module(model, family.words))
        bias = getattr(self.norm, "bias", None)
        self.norm_bias = self.words.new_zeros(self.words.shape[1]) if bias is None else bias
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
            else self.norm_bias.new_zeros(
                min(_MOST_POSITIONS, family.longest_input(model)), len(self.norm_bias)
            ).double()
        )
        if types:
            self.position_rows = self.position_rows + embedding_table(types)[0]
        # What a word's segment adds to that. A token of a pair's second text is its word plus `len(words)`.
        self.segment_rows = self.words.new_zeros(1, self.words.shape[1])
        if types and family.segments(model, torch.zeros(1, 1, device=self.device)) is not None:
            self.segment_rows = embedding_table(types)[:2] - embedding_table(types)[0]
        self._position_rows = self.position_rows.float()
        self._names = {module: name for name, module in model.named_modules()}

    def first_layers(self, count: int) -> Self:
        first = copy.copy(self)
        first.layers, first.span_layers = self.layers[:count], self.span_layers[:count]
        return first

    def name_of(self, module: nn.Module) -> str:
        return self._names[module]

    def vectors(self, tokens: torch.Tensor) -> torch.Tensor:
        is_second = (tokens >= len(self.words))[:, None]
        return self.words[tokens % len(self.words)] + is_second * self.segment_rows[-1]

    def places(self, longest: int) -> torch.Tensor:
        """All that may be added to a word: the positions' rows, once for each segment."""
        return (self.segment_rows[:, None] + self.position_rows[:longest]).flatten(0, 1)

    def keys_of(self, embeddings: torch.Tensor) -> torch.Tensor:
        """What each adds to a key of the first layer, apart from one factor for each token."""
        inputs = F.pad(self.as_inputs(embeddings).float(), (0, 0, 1, 0))
        keys = self.layers[0].split(self.layers[0].key(self._widened(inputs)))
        return keys[:, 1:] - keys[:, :1]

    def embed(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.norm(self.vectors(tokens) + self._position_rows[positions if self.has_positions else 0])

    def deviations(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """What LayerNorm divides each word plus its position by."""
        sums = self.vectors(tokens) + self._position_rows[positions]
        return (sums.var(1, correction=0, keepdim=True) + self.norm.eps).sqrt()

    def as_inputs(self, embeddings: torch.Tensor) -> torch.Tensor:
        """What embeddings add to the first layer's input, apart from one factor for each token."""
        return (embeddings - embeddings.mean(1, keepdim=True)) * self.norm.weight

    def run(self, tokens: torch.Tensor, positions: torch.Tensor, owners: torch.Tensor) -> Pass:
        """Each token attends to those with the same owner."""
        found, records = Pass([], [], [], positions, owners), _groups(owners).values()

        def attend(depth: int, hidden: torch.Tensor) -> torch.Tensor:
            layer = self.layers[depth]
            queries, (keys, values) = layer.queries(hidden), layer.keys_and_values(hidden)
            found.keys.append(keys)
            found.values.append(values)
            output = torch.empty_like(values)
            for slots in records:
                scores = layer.scores(queries[:, slots], keys[:, slots], positions[slots], positions[slots])
                output[:, slots] = scores.softmax(-1) @ values[:, slots]
            return output

        found.activations.extend(self.activations(self.embed(tokens, positions), attend))
        return found

    def try_out(self, tokens: torch.Tensor, slots: torch.Tensor, among: Pass) -> Iterator[torch.Tensor]:
        """Each layer's activations for each token in place of its slot's, with the others as they are."""
        positions, records, tried = (
            among.positions[slots],
            _groups(among.owners),
            _groups(among.owners[slots]),
        )

        def attend(depth: int, hidden: torch.Tensor) -> torch.Tensor:
            layer = self.layers[depth]
            queries, (keys, values) = layer.queries(hidden), layer.keys_and_values(hidden)
            own_scores, output = layer.own_scores(queries, keys), torch.empty_like(values)
            for owner, rows in tried.items():
                others = records[owner]
                scores = layer.scores(
                    queries[:, rows], among.keys[depth][:, others], positions[rows], among.positions[others]
                )
                replaced = slots[rows, None] == others
                weights = torch.where(replaced, own_scores[:, rows, None], scores).softmax(-1)
                from_self = (weights * replaced).sum(-1, keepdim=True) * values[:, rows]
                output[:, rows] = from_self + (weights * ~replaced) @ among.values[depth][:, others]
            return output

        return self.activations(self.embed(tokens, positions), attend)

    def activations(self, inputs: torch.Tensor, attend: Attend) -> Iterator[torch.Tensor]:
        hidden = self._widened(inputs)
        for depth, layer in enumerate(self.layers):
            hidden, activations = layer.feed_forward(hidden, attend(depth, hidden).transpose(0, 1).flatten(1))
            if self.outputs or depth + 1 < len(self.layers):
                hidden = layer.output(hidden, activations)
            yield hidden if self.outputs else activations

    def _widened(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._projection(inputs) if self._projection else inputs


def _groups(owners: torch.Tensor) -> dict[int, torch.Tensor]:
    names, counts = owners.unique(return_counts=True)
    return dict(zip(names.tolist(), owners.argsort(stable=True).split(counts.tolist()), strict=True))
