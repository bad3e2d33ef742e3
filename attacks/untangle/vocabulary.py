"""Vocabulary: which tokens the batch holds, and how long its longest record is."""

from dataclasses import dataclass

import torch

from attacks._engine.lengths import SHORTEST, longest_record
from attacks._engine.tokens import leaked_tokens, table_gradient
from attacks.untangle.adapters import pursue_tokens, split_rows
from attacks.untangle.encoder import Encoder
from attacks.untangle.gradients import Gradients
from fedsim import NotApplicable

# Where the inputs span nearly every dimension, the weakest directions stand in for the null space.
_MIN_EMPTY, _WEAKEST_SHARE = 0.02, 0.125
_MIN_GAP = 20.0
_DROPOUT_TOLERANCE, _UNUSED_POSITION_RATIO = 0.85, 1.35
_WORDS_AT_ONCE = 8192


@dataclass(frozen=True)
class Vocabulary:
    tokens: torch.Tensor
    longest: int
    # Removes the softmax's part from the rows of a word table that is tied to the output layer.
    projector: torch.Tensor | None = None


def find_vocabulary(gradients: Gradients, encoder: Encoder, adaptive: bool) -> Vocabulary:
    rows = leaked_tokens(gradients.view, adaptive)
    longest = longest_record(gradients.view, encoder.first_position, adaptive)
    max_length = gradients.view.training.max_length if encoder.has_positions else 1
    if rows is None:
        found = _from_first_layer(gradients, encoder, longest or max_length)
        return Vocabulary(found.tokens, longest or found.longest)
    if encoder.has_positions and not table_gradient(gradients.view, gradients.view.family.position_table):
        try:
            longest = _from_first_layer(gradients, encoder, max_length).longest
        except NotApplicable:
            longest = max(SHORTEST, min(max_length, len(rows.indices)))
    return Vocabulary(rows.indices.to(encoder.device), longest or SHORTEST, rows.projector)


def _from_first_layer(gradients: Gradients, encoder: Encoder, positions: int) -> Vocabulary:
    """Test every token at every position against the span of the first layer's inputs, as DAGER does."""
    layers = list(filter(gradients.has, encoder.readers))
    if not layers:
        return _from_adapters(gradients, encoder, positions)
    inside = gradients.inputs_of(layers, encoder.norm_bias.double()).directions
    width = inside.shape[1]
    if not len(inside):
        return Vocabulary(torch.empty(0, dtype=torch.long, device=encoder.device), SHORTEST)
    if len(inside) > (1 - _MIN_EMPTY) * width:
        inside = inside[: round((1 - _WEAKEST_SHARE) * width)]
    outside = torch.linalg.qr(inside.T, mode="complete").Q[:, len(inside) :]

    def squared_sums(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return left.square().sum(1)[:, None] + 2 * left @ right.T + right.square().sum(1)

    position_rows = encoder.as_inputs(encoder.places(positions))
    distances = torch.cat(
        [
            squared_sums(words @ outside, position_rows @ outside) / squared_sums(words, position_rows)
            for words in (encoder.as_inputs(part.double()) for part in encoder.words.split(_WORDS_AT_ONCE))
        ]
    )
    distances = distances.unflatten(1, (len(encoder.segment_rows), -1)).amin(1).clamp_min(1e-14)
    nearest, tokens = (part[: len(inside) + 1] for part in distances.amin(1).sort())
    gap, last = (nearest[1:] / nearest[:-1]).max(0)
    if gap > _MIN_GAP:
        used = (distances < (nearest[last] * nearest[last + 1]).sqrt()).any(0).nonzero()
        return Vocabulary(tokens[: last + 1], max(SHORTEST, int(used.max()) + 1))
    rate = gradients.view.training.dropout or encoder.dropout_rate
    # Dropout changes `rate` of an input's energy, of which the null space gets its proportional share.
    tokens = tokens[nearest < _DROPOUT_TOLERANCE * rate * outside.shape[1] / width]
    return Vocabulary(tokens, _used_positions(distances[tokens]) if len(tokens) else SHORTEST)


def _from_adapters(gradients: Gradients, encoder: Encoder, positions: int) -> Vocabulary:
    gradient = gradients.adapters(encoder.readers)
    if gradient is None:
        raise NotApplicable(
            "no gradient shows the embeddings. LoRA's B alone does only for few tokens, and not after Adam "
            "or pruning. Try confirm."
        )
    positions = min(positions, gradient.shape[1] // 3)
    tokens = pursue_tokens(gradient, encoder, positions, gradients.adapter_noise(encoder.readers))
    rows = split_rows(
        gradient, encoder, torch.cat([encoder.words[tokens].double(), encoder.position_rows[:positions]])
    )
    # Rounding leaves a little weight on unused positions, so the end is where the weights fall for good.
    weights = rows[len(tokens) :].norm(dim=1)[SHORTEST - 1 :]
    falls = weights[:-1] / weights.flip(0).cummax(0).values.flip(0)[1:].clamp_min(1e-300)
    if len(falls) and falls.max() > _MIN_GAP:
        return Vocabulary(tokens, SHORTEST + int(falls.argmax()))
    # Dropout leaves much on every position, and then only the tokens' number bounds the length.
    return Vocabulary(tokens, max(SHORTEST, min(positions, len(tokens))))


def _used_positions(distances: torch.Tensor) -> int:
    """The batch's tokens lie closer to the span at the positions that are in use than at the others."""
    typical = distances.median(0).values
    near, far = typical[1:SHORTEST].mean(), typical.max()
    if len(typical) < SHORTEST or far < _UNUSED_POSITION_RATIO * near:
        return len(typical)
    beyond = (typical > _UNUSED_POSITION_RATIO * near).nonzero()
    return max(SHORTEST, int(beyond[0]))
