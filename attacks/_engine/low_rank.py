"""A captured gradient as two thin factors. Its rank is at most the number of its tokens."""

from dataclasses import dataclass

import torch

from attacks._engine.spectra import gram_eigh

_PROBES = 16
# About ten times what float32 rounding leaves outside the true range.
_LEFT_OUT = 5e-6
_TRIMMED = 1e-6


@dataclass(frozen=True)
class LowRank:
    """The matrix `left @ right`. Like FixedMatrix, it multiplies outside autograd."""

    left: torch.Tensor
    right: torch.Tensor

    def times(self, rows: torch.Tensor, transposed: bool) -> torch.Tensor:
        return rows @ self.right.mT @ self.left.mT if transposed else rows @ self.left @ self.right


def factorise(matrix: torch.Tensor) -> LowRank | None:
    """By a randomised range finder (Halko et al., 2011). None where they would not halve the work."""
    rows, columns = matrix.shape
    if rows > columns:
        flipped = factorise(matrix.T)
        return flipped and LowRank(flipped.right.T, flipped.left.T)
    if rows <= _PROBES:
        return LowRank(torch.eye(rows).to(matrix), matrix)
    generator, samples = torch.Generator().manual_seed(0), matrix.new_empty(rows, 0)
    while 2 * (samples.shape[1] + _PROBES) * (rows + columns) <= rows * columns:
        basis = torch.linalg.qr(samples).Q
        fresh = matrix @ torch.randn(columns, _PROBES, generator=generator).to(matrix)
        samples = torch.cat([samples, fresh], 1)
        if (fresh - basis @ (basis.T @ fresh)).norm() <= _LEFT_OUT * fresh.norm():
            basis = torch.linalg.qr(samples).Q
            return _trimmed(basis, basis.T @ matrix)
    return None


def _trimmed(basis: torch.Tensor, weights: torch.Tensor) -> LowRank:
    """Without the spare probes' directions, which hold only rounding errors."""
    squares, turn = gram_eigh(weights.T.double())
    turn = turn[:, squares.cumsum(0) >= _TRIMMED**2 * squares.sum()].to(weights)
    return LowRank(basis @ turn, turn.T @ weights)
