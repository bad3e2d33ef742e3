"""What a right answer looks like: its feed-forward activations span the rows of a weight's gradient."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import nn

from attacks.untangle.gradients import Gradients

_DAMPED_DIRECTIONS = 128
_UNIT_FLOOR, _DIRECTION_FLOOR = 0.02, 0.3
_RIDGE = 0.05
_INSIDE = 0.1


class Span:
    """One layer's observed row space, in coordinates that damp what all tokens share."""

    def __init__(self, gradients: Gradients, layer: nn.Module, typical: torch.Tensor) -> None:
        """`typical` are the activations of made-up records."""
        self._mean, self._scale = typical.mean(0), 1 / (typical.std(0) + _UNIT_FLOOR)
        count = min(_DAMPED_DIRECTIONS, min(typical.shape) // 16 + 1)
        _, values, self._common = torch.svd_lowrank((typical - self._mean) * self._scale, count, niter=1)
        variances = values**2 / len(typical) + _DIRECTION_FLOOR
        self._damping = 1 - (variances[-1] / variances).sqrt()
        if not gradients.can_centre(layer):
            self._mean.zero_()
        space = gradients.inputs_of([layer], self._mean.double())
        whitened = self._whiten(space.directions)
        root = torch.linalg.cholesky(whitened @ whitened.T)
        self.basis = torch.linalg.solve_triangular(root, whitened, upper=False).float()
        # Directions count by how far they stand above the noise.
        self.rows = self.basis * space.purity.sqrt().float()[:, None]
        self.energy = float(space.purity.sum())
        # The activations of records that are certain, and no longer part of the search.
        self.peeled = self.rows[:0]

    def units(self, activations: torch.Tensor) -> torch.Tensor:
        return F.normalize(self._whiten(activations - self._mean), dim=1)

    def distance(self, units: torch.Tensor) -> torch.Tensor:
        return (units - units @ self.basis.T @ self.basis).norm(dim=1)

    def _whiten(self, rows: torch.Tensor) -> torch.Tensor:
        rows, common = rows * self._scale, self._common.to(rows.dtype)
        return rows - (rows @ common * self._damping) @ common.T


class Fit:
    """The ridge regression of a span's rows on some tokens' activations."""

    def __init__(self, span: Span, units: torch.Tensor, ridge: float = _RIDGE) -> None:
        self.span, self.ridge, self.count = span, ridge, len(units)
        self.units = torch.cat([units, span.peeled])
        gram = self.units @ self.units.T
        gram.diagonal().add_(ridge)
        self._root = torch.linalg.cholesky(gram)
        overlaps = self.units @ span.rows.T
        self._weights = torch.cholesky_solve(overlaps, self._root)
        self._inside = overlaps[: self.count].square().sum(1)
        self.residual = span.energy - float((self._weights * overlaps).sum())

    @cached_property
    def _inverse(self) -> torch.Tensor:
        return torch.cholesky_inverse(self._root)

    def grad(self) -> torch.Tensor:
        """Of the residual, with respect to the tokens' unit vectors."""
        return -2 * self._weights[: self.count] @ (self.span.rows - self._weights.T @ self.units)

    def needed(self) -> torch.Tensor:
        """How much the residual would grow without each token."""
        return (self._weights.square().sum(1) / self._inverse.diagonal())[: self.count]

    def merits(self) -> torch.Tensor:
        """A token that stands twice at one position is hardly needed, but still lies inside."""
        return self.needed() + _closeness(self._inside)

    def merits_in_place(self, units: torch.Tensor, replaced: torch.Tensor) -> torch.Tensor:
        """The merit that each of `units` would have in place of the token that `replaced` names."""
        overlaps, products = units @ self.span.rows.T, units @ self.units.T
        solved = products @ self._inverse
        freed, pivot = solved.gather(1, replaced[:, None])[:, 0], self._inverse.diagonal()[replaced]
        explained = overlaps - products @ self._weights + self._weights[replaced] * (freed / pivot)[:, None]
        novelty = 1 + self.ridge - (solved * products).sum(1) + freed**2 / pivot
        return explained.square().sum(1) / novelty + _closeness(overlaps.square().sum(1))


def _closeness(inside: torch.Tensor) -> torch.Tensor:
    """Rises steeply near 1: a wrong token can lie mostly inside a span, but not wholly."""
    return -_INSIDE * (1.005 - inside).log()
