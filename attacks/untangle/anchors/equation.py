"""The gradient of a query, from the keys and values of its record.

In each head it is the covariance, under the query's attention, of the keys with the products of their values
and the gradient at the attention's output. Tensors have the axes (head, anchor or token, width).
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from attacks._engine.spectra import gram_eigh
from attacks.untangle.encoder import Encoder

_SHRINKAGE = 0.1
# Shrinks each anchor's gain towards the median gain, as a share of the median prediction's energy.
_GAIN_SHRINKAGE = 0.2
_MAX_LOGIT = 25.0


class Anchors(NamedTuple):
    # Each anchor's row in the placement's tables.
    rows: torch.Tensor
    positions: torch.Tensor
    queries: torch.Tensor
    # Whitened, and of length 1 over all heads.
    query_grads: torch.Tensor
    # At the attention's output, up to a gain and an unknown multiple of `null_direction`.
    output_grads: torch.Tensor
    null_direction: torch.Tensor
    value_grads: torch.Tensor
    # What all those gradients were divided by, as a multiple of the median.
    sizes: torch.Tensor

    def select(self, index: torch.Tensor) -> "Anchors":
        return Anchors(self.rows[index], self.positions[index], *(field[:, index] for field in self[2:]))

    def within(self, rows: torch.Tensor) -> "Anchors":
        """The anchors that occur in the record whose tokens have these rows."""
        there = rows[self.positions.clamp_max(len(rows) - 1)]
        return self.select(((self.positions < len(rows)) & (there == self.rows)).nonzero()[:, 0])


class Keys(NamedTuple):
    """The first layer's keys and values for some tokens, each at its position."""

    positions: torch.Tensor
    plain: torch.Tensor
    whitened: torch.Tensor
    values: torch.Tensor

    def select(self, index: torch.Tensor) -> "Keys":
        return Keys(self.positions[index], *(field[:, index] for field in self[1:]))


@dataclass(frozen=True)
class Equation:
    encoder: Encoder
    # The placement's tokens.
    tokens: torch.Tensor
    centre: torch.Tensor
    whitener: torch.Tensor

    def keys(self, rows: torch.Tensor, positions: torch.Tensor) -> Keys:
        keys, values = self.encoder.layers[0].keys_and_values(
            self.encoder.embed(self.tokens[rows], positions)
        )
        keys = keys - self.centre
        return Keys(positions, keys, keys @ self.whitener, values.contiguous())

    def odds(self, anchors: Anchors, keys: Keys) -> torch.Tensor:
        """The attention that each anchor would give each key, before it is made to sum to 1."""
        logits = self.encoder.layers[0].scores(anchors.queries, keys.plain, anchors.positions, keys.positions)
        return logits.clamp_(-_MAX_LOGIT, _MAX_LOGIT).exp_()


def calibrated(
    anchors: Anchors, main: torch.Tensor, along_null: torch.Tensor, shrinkage: float = _GAIN_SHRINKAGE
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output gradients that fit best, and the query gradients that they predict.

    `main` and `along_null` are the predictions from `output_grads` and from `null_direction`.
    """

    def total(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return dot(left, right).sum(0)

    seen, energy = anchors.query_grads, total(along_null, along_null) * (1 + shrinkage) + 1e-30
    orthogonal = main - along_null * (total(main, along_null) / energy)
    agreement, size = total(orthogonal, seen), total(orthogonal, main) + 1e-30
    weight = shrinkage * size.median()
    gains = ((agreement + weight * (agreement / size).median()) / (size + weight)).clamp_min(0)
    shifts = total(seen - gains * main, along_null) / energy
    return gains * anchors.output_grads + shifts * anchors.null_direction, gains * main + shifts * along_null


def fitted(
    anchors: Anchors, attention: torch.Tensor, keys: Keys, shrinkage: float = _GAIN_SHRINKAGE
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `calibrated`, for this attention."""

    def predicted(output_grads: torch.Tensor) -> torch.Tensor:
        products = output_grads @ keys.values.mT
        return (attention * (products - dot(attention, products))) @ keys.whitened

    return calibrated(anchors, predicted(anchors.output_grads), predicted(anchors.null_direction), shrinkage)


def whitener(*samples: torch.Tensor) -> torch.Tensor:
    """A whitening matrix for each head, with equal weight on each of `samples`."""
    scaled = [sample / (sample.square().sum((1, 2), keepdim=True) + 1e-30).sqrt() for sample in samples]
    values, directions = gram_eigh(torch.cat(scaled, 1) / len(samples) ** 0.5)
    return directions / (values + _SHRINKAGE * values.mean(1, keepdim=True) + 1e-12).sqrt()[:, None]


def dot(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left * right).sum(-1, keepdim=True)
