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
# The weight of the usual gain in an anchor's own, as a share of the usual prediction's energy.
_USUAL_GAIN = 0.2
_LARGEST_LOGIT = 25.0


class Anchors(NamedTuple):
    # In the placement's tables.
    rows: torch.Tensor
    positions: torch.Tensor
    queries: torch.Tensor
    # Whitened, and of length 1 over all heads.
    query_grads: torch.Tensor
    # At the attention's output, apart from a gain and some multiple of `slack`.
    output_grads: torch.Tensor
    slack: torch.Tensor
    value_grads: torch.Tensor
    # What all those gradients were divided by, as a multiple of the median.
    sizes: torch.Tensor

    def select(self, index: torch.Tensor) -> "Anchors":
        return Anchors(self.rows[index], self.positions[index], *(field[:, index] for field in self[2:]))

    def within(self, rows: torch.Tensor) -> "Anchors":
        """Those that stand in a record of these tokens."""
        there = rows[self.positions.clamp_max(len(rows) - 1)]
        return self.select(((self.positions < len(rows)) & (there == self.rows)).nonzero()[:, 0])


class Keys(NamedTuple):
    """Of some tokens, each at its position."""

    positions: torch.Tensor
    plain: torch.Tensor
    whitened: torch.Tensor
    values: torch.Tensor

    def select(self, index: torch.Tensor) -> "Keys":
        return Keys(self.positions[index], *(field[:, index] for field in self[1:]))


@dataclass(frozen=True)
class Equation:
    encoder: Encoder
    # The placement's.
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
        return logits.clamp_(-_LARGEST_LOGIT, _LARGEST_LOGIT).exp_()


def calibrated(
    anchors: Anchors, main: torch.Tensor, spare: torch.Tensor, caution: float = _USUAL_GAIN
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output gradients that fit best, and the query gradients that they predict.

    `main` and `spare` are the predictions from `output_grads` and from `slack`.
    """

    def total(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return dot(left, right).sum(0)

    seen, energy = anchors.query_grads, total(spare, spare) * (1 + caution) + 1e-30
    apart = main - spare * (total(main, spare) / energy)
    agreement, size = total(apart, seen), total(apart, main) + 1e-30
    weight = caution * size.median()
    gains = ((agreement + weight * (agreement / size).median()) / (size + weight)).clamp_min(0)
    shifts = total(seen - gains * main, spare) / energy
    return gains * anchors.output_grads + shifts * anchors.slack, gains * main + shifts * spare


def fitted(
    anchors: Anchors, attention: torch.Tensor, keys: Keys, caution: float = _USUAL_GAIN
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `calibrated`, for this attention."""

    def predicted(output_grads: torch.Tensor) -> torch.Tensor:
        products = output_grads @ keys.values.mT
        return (attention * (products - dot(attention, products))) @ keys.whitened

    return calibrated(anchors, predicted(anchors.output_grads), predicted(anchors.slack), caution)


def whitener(*samples: torch.Tensor) -> torch.Tensor:
    """For each head, with equal weight on each of `samples`."""
    scaled = [each / (each.square().sum((1, 2), keepdim=True) + 1e-30).sqrt() for each in samples]
    values, directions = gram_eigh(torch.cat(scaled, 1) / len(samples) ** 0.5)
    return directions / (values + _SHRINKAGE * values.mean(1, keepdim=True) + 1e-12).sqrt()[:, None]


def dot(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left * right).sum(-1, keepdim=True)
