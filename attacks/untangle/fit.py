"""The ridge regression of a span's rows on some tokens' activations."""

from functools import cached_property

import torch
from torch.linalg import solve_triangular

from attacks._engine.matmul import inner_products
from attacks.untangle.spans import Span

_RESIDUAL_DAMPING = 0.03
# Floors on the residual's share of the span, and on the share of the layer's width that is free.
_MIN_RESIDUAL, _MIN_FREE = 0.05, 0.2
# A token with a smaller component outside the others' span scores as chance.
_MIN_NOVELTY = 0.003
# Closeness to the span counts only while the span has about one direction for each token.
_CLOSENESS_WEIGHT, _MAX_TOKENS_PER_DIRECTION = 0.8, 1.2


class Fit:
    def __init__(self, span: Span, units: torch.Tensor, ridge: float) -> None:
        self.span, self.ridge, self.count = span, ridge, len(units)
        self.units = torch.cat([units, span.certified_units])
        # The share of the layer's width that the tokens leave free.
        self.free = max(1 - len(self.units) / units.shape[1], _MIN_FREE)
        self._cholesky = torch.linalg.cholesky(_lower_gram(self.units, ridge))
        overlaps = inner_products(self.units, span.rows)
        self._weights = torch.cholesky_solve(overlaps, self._cholesky)
        self.residual = span.energy - float((self._weights * overlaps).sum())

    def grad(self) -> torch.Tensor:
        """The residual's gradient with respect to the tokens' unit vectors."""
        return -2 * self._weights[: self.count] @ self._residual_rows

    def logdet_grad(self) -> torch.Tensor:
        """As `grad`, for the log determinant of the residual's covariance, which weighs weak tokens up."""
        covariance = self._residual_rows @ self._residual_rows.T
        covariance.diagonal().add_(_RESIDUAL_DAMPING * covariance.diagonal().mean() + 1e-9)
        weights = torch.cholesky_solve(self._weights[: self.count].T, torch.linalg.cholesky(covariance))
        return -weights.T @ self._residual_rows

    def unexplained(self) -> float:
        """The residual's share of the span, corrected for what random tokens would have fitted."""
        return float(self._residual_rows.square().sum()) / self.span.energy / self.free

    def leave_one_out(self) -> torch.Tensor:
        """How much the residual would grow without each token."""
        return (self._weights.square().sum(1) / self._pivots)[: self.count]

    def scores(self) -> torch.Tensor:
        """The log ratio of what each token explains to what a random direction would."""
        explained = self._weights.square().sum(1) / self._pivots.square()
        return self._score(explained, 1 / self._pivots - self.ridge)[: self.count] + self._closeness(
            self.units[: self.count]
        )

    def scores_in_place(self, units: torch.Tensor, replaced: torch.Tensor) -> torch.Tensor:
        """The score that each of `units` would have in place of the token that `replaced` names."""
        known = inner_products(units, self._basis)
        freed, pivot = (known * self._inverse_cholesky.T[replaced]).sum(1), self._pivots[replaced]
        explained = (
            inner_products(units, self._residual_rows) + self._weights[replaced] * (freed / pivot)[:, None]
        )
        novelty = 1 - known.square().sum(1) + freed**2 / pivot
        return self._score(explained.square().sum(1), novelty) + self._closeness(units)

    def _closeness(self, units: torch.Tensor) -> torch.Tensor | float:
        """A token that stands twice at one position explains nothing new, but lies wholly inside the span."""
        if not self.span.holds_tokens or len(self.units) > _MAX_TOKENS_PER_DIRECTION * self.span.energy:
            return 0.0
        return -_CLOSENESS_WEIGHT * (1.005 - inner_products(units, self.span.rows).square().sum(1)).log()

    def _score(self, explained: torch.Tensor, novelty: torch.Tensor) -> torch.Tensor:
        chance = max(self.residual, _MIN_RESIDUAL * self.span.energy) / (self.free * self.units.shape[1])
        return ((explained / chance + _MIN_NOVELTY) / (novelty.clamp_min(0) + _MIN_NOVELTY)).log()

    @cached_property
    def _inverse_cholesky(self) -> torch.Tensor:
        return solve_triangular(
            self._cholesky, torch.eye(len(self._cholesky), device=self._cholesky.device), upper=False
        )

    @cached_property
    def _pivots(self) -> torch.Tensor:
        """The diagonal of the Gram matrix's inverse."""
        return self._inverse_cholesky.square().sum(0)

    @cached_property
    def _basis(self) -> torch.Tensor:
        return solve_triangular(self._cholesky, self.units, upper=False).contiguous()

    @cached_property
    def _residual_rows(self) -> torch.Tensor:
        return self.span.rows - self._weights.T @ self.units


def _lower_gram(units: torch.Tensor, ridge: float, block: int = 256) -> torch.Tensor:
    """Cholesky's factorisation reads only the lower triangle, which is half the work."""
    gram = units.new_zeros(len(units), len(units))
    for start in range(0, len(units), block):
        gram[start : start + block, : start + block] = inner_products(
            units[start : start + block], units[: start + block]
        )
    gram.diagonal().add_(ridge)
    return gram
