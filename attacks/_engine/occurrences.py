"""Which token stands at which position, from the two embedding gradients.

A token's row and a position's row both sum the gradients of their occurrences. If those are independent,
the rows' covariance is the Laplacian of the graph that links each token to its positions, and a sparse
Bayesian fit (MacKay's updates) switches off the links that are not needed.
"""

from typing import NamedTuple

import torch

from attacks._engine.spectra import gram_eigh

_ITERATIONS = 40
# For as many rows as they are wide.
_WHITENING_SHRINKAGE = 0.5
_UNEXPLAINED = 1e-3


class Links(NamedTuple):
    """Tables have the axes (token, position)."""

    # Near 1 where the token likely stands there, and near 0 elsewhere.
    strengths: torch.Tensor
    # The variance of the gradient of the token's occurrences there.
    variances: torch.Tensor
    # What speaks for a further link there, in deviations.
    leanings: torch.Tensor | None = None


def fit_links(
    by_token: torch.Tensor, by_position: torch.Tensor, views: int = 1, alike: torch.Tensor | None = None
) -> Links:
    """The rows may hold several views of the occurrences side by side. `alike` are more such rows."""
    parts = torch.cat([by_token, -by_position]).double().chunk(views, 1)
    samples = parts if alike is None else alike.double().chunk(views, 1)
    tokens, rows = len(by_token), torch.cat(list(map(_whitened, parts, samples)), 1)
    covariance = rows @ rows.T
    energy = covariance.diag() + 1e-12 * covariance.diag().max()

    def along_links(matrix: torch.Tensor) -> torch.Tensor:
        diagonal = matrix.diag()
        return diagonal[:tokens, None] + diagonal[None, tokens:] - 2 * matrix[:tokens, tokens:]

    variance = torch.minimum(energy[:tokens, None], energy[None, tokens:]) / 20
    for _ in range(_ITERATIONS):
        laplacian = torch.diag(torch.cat([variance.sum(1), variance.sum(0)]) + _UNEXPLAINED * energy)
        laplacian[:tokens, tokens:], laplacian[tokens:, :tokens] = -variance, -variance.T
        precision = torch.linalg.inv(laplacian)
        variance = variance * along_links(precision @ covariance @ precision) / along_links(precision)
    left = precision @ rows
    # Where the rows do not sum to zero, as under signs, all share what is over.
    left = torch.nn.functional.normalize(left - energy @ left / energy.sum(), dim=1)
    return Links(
        (variance * along_links(precision)).nan_to_num(0).clamp(0, 1),
        variance.nan_to_num(0),
        -(left[:tokens] @ left[tokens:].T).nan_to_num(0) * rows.shape[1] ** 0.5,
    )


def _whitened(rows: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
    """Damps the directions that all occurrences share, which would pass for links."""
    unit = torch.nn.functional.normalize(sample, dim=1)
    values, directions = gram_eigh(unit)
    values = values / (values.mean() + 1e-30)
    rows = rows @ (directions / (values + _WHITENING_SHRINKAGE * len(values) / len(sample)).sqrt())
    return rows / rows.norm(dim=1).mean()
