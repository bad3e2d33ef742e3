"""The ridge regression of a span's rows on some tokens' activations."""

from functools import cached_property

import torch
from torch.linalg import solve_triangular

from attacks.untangle.spans import Span

_RIDGE, _RESIDUAL_DAMPING = 0.05, 0.03
# The least that counts as left of the span, and as free of the layer's width.
_LEAST_LEFT, _LEAST_FREE = 0.05, 0.2
# A token with less of a direction of its own has the merit of chance.
_LEAST_NOVELTY = 0.003
# The weight of closeness, which counts only up to this many tokens for each direction above the noise.
_INSIDE, _ROOM = 0.8, 1.2


class Fit:
    def __init__(self, span: Span, units: torch.Tensor, ridge: float = _RIDGE) -> None:
        self.span, self.ridge, self.count = span, ridge, len(units)
        self.units = torch.cat([units, span.peeled])
        # The share of the layer's width that the tokens leave free.
        self.free = max(1 - len(self.units) / units.shape[1], _LEAST_FREE)
        self._root = torch.linalg.cholesky(_lower_gram(self.units, ridge))
        overlaps = self.units @ span.rows.T
        self._weights = torch.cholesky_solve(overlaps, self._root)
        self.residual = span.energy - float((self._weights * overlaps).sum())

    def grad(self) -> torch.Tensor:
        """Of the residual, with respect to the tokens' unit vectors."""
        return -2 * self._weights[: self.count] @ self._left

    def sharp_grad(self) -> torch.Tensor:
        """As `grad`, for the log determinant of the residual's covariance, so that faint tokens count too."""
        covariance = self._left @ self._left.T
        covariance.diagonal().add_(_RESIDUAL_DAMPING * covariance.diagonal().mean() + 1e-9)
        weights = torch.cholesky_solve(self._weights[: self.count].T, torch.linalg.cholesky(covariance))
        return -weights.T @ self._left

    def unexplained(self) -> float:
        """The share of the span that is left, allowing for what any tokens would have fitted."""
        return float(self._left.square().sum()) / self.span.energy / self.free

    def needed(self) -> torch.Tensor:
        """How much the residual would grow without each token."""
        return (self._weights.square().sum(1) / self._pivots)[: self.count]

    def merits(self) -> torch.Tensor:
        """The log of what each token explains, over what a direction of its own would by chance."""
        explained = self._weights.square().sum(1) / self._pivots.square()
        return self._merit(explained, 1 / self._pivots - self.ridge)[: self.count] + self._closeness(
            self.units[: self.count]
        )

    def merits_in_place(self, units: torch.Tensor, replaced: torch.Tensor) -> torch.Tensor:
        """The merit that each of `units` would have in place of the token that `replaced` names."""
        known = units @ self._basis.T
        freed, pivot = (known * self._inverse_root.T[replaced]).sum(1), self._pivots[replaced]
        explained = units @ self._left.T + self._weights[replaced] * (freed / pivot)[:, None]
        novelty = 1 - known.square().sum(1) + freed**2 / pivot
        return self._merit(explained.square().sum(1), novelty) + self._closeness(units)

    def _closeness(self, units: torch.Tensor) -> torch.Tensor | float:
        """A token that stands twice at one position explains nothing new, but lies wholly inside the span."""
        if not self.span.holds_tokens or len(self.units) > _ROOM * self.span.energy:
            return 0.0
        return -_INSIDE * (1.005 - (units @ self.span.rows.T).square().sum(1)).log()

    def _merit(self, explained: torch.Tensor, novelty: torch.Tensor) -> torch.Tensor:
        chance = max(self.residual, _LEAST_LEFT * self.span.energy) / (self.free * self.units.shape[1])
        return ((explained / chance + _LEAST_NOVELTY) / (novelty.clamp_min(0) + _LEAST_NOVELTY)).log()

    @cached_property
    def _inverse_root(self) -> torch.Tensor:
        return solve_triangular(self._root, torch.eye(len(self._root), device=self._root.device), upper=False)

    @cached_property
    def _pivots(self) -> torch.Tensor:
        """The diagonal of the Gram matrix's inverse."""
        return self._inverse_root.square().sum(0)

    @cached_property
    def _basis(self) -> torch.Tensor:
        return solve_triangular(self._root, self.units, upper=False)

    @cached_property
    def _left(self) -> torch.Tensor:
        return self.span.rows - self._weights.T @ self.units


def _lower_gram(units: torch.Tensor, ridge: float, block: int = 256) -> torch.Tensor:
    """Cholesky's factorisation reads only the lower triangle, which is half the work."""
    gram = units.new_zeros(len(units), len(units))
    for start in range(0, len(units), block):
        gram[start : start + block, : start + block] = units[start : start + block] @ units[: start + block].T
    gram.diagonal().add_(ridge)
    return gram
