"""What pruning and signs did to each column of a gradient, learned from a draft's activations."""

from typing import NamedTuple

import torch

_ITERATIONS = 4
_RIDGE, _MIN_RIDGE = 0.5, 1e-20
# Floors on a row's and a column's scale, as shares of the mean scale.
_ROW_FLOOR, _COLUMN_FLOOR = 0.3, 0.2
# Of a gain's relative change in one iteration.
_PRIOR_VARIANCE = 0.25


class Gains(NamedTuple):
    """A column of `matrix` is about that of the gradient times its gain, plus noise of size 1."""

    matrix: torch.Tensor
    gains: torch.Tensor


def learn_gains(distorted: torch.Tensor, activations: torch.Tensor, signs: bool) -> Gains:
    """Each column is predicted from the others, so that none can explain itself."""
    matrix = distorted / _sizes(distorted.T, _ROW_FLOOR)[:, None]
    gains = 1 / _sizes(activations, _COLUMN_FLOOR) if signs else torch.ones_like(matrix[0])
    noise = _sizes(matrix, _COLUMN_FLOOR)
    for _ in range(_ITERATIONS):
        inputs, seen = activations * (gains / noise), matrix / noise
        gram = inputs @ inputs.T
        gram.diagonal().add_(_RIDGE * gram.diagonal().median() + _MIN_RIDGE)
        basis = torch.linalg.solve_triangular(torch.linalg.cholesky(gram), inputs, upper=False)
        predicted = seen - (seen - seen @ basis.T @ basis) / (1 - basis.square().sum(0)).clamp_min(0.01)
        agreement, energy = (seen * predicted).sum(0), predicted.square().sum(0)
        usual = agreement.sum() / energy.sum().clamp_min(1e-30)
        change = ((agreement + usual / _PRIOR_VARIANCE) / (energy + 1 / _PRIOR_VARIANCE)).clamp_min(0)
        gains, noise = gains * change, _sizes((seen - change * predicted) * noise, _COLUMN_FLOOR)
    return Gains(matrix / noise, gains / noise)


def _sizes(matrix: torch.Tensor, floor: float) -> torch.Tensor:
    sizes = matrix.square().mean(0).sqrt()
    return sizes + floor * sizes.mean() + 1e-30
