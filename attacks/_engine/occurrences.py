"""Which token stands at which position, from the two embedding gradients.

A token's row and a position's row both sum the gradients of their occurrences. If those are independent,
the rows' covariance is the Laplacian of the graph that links each token to its positions, and a sparse
Bayesian fit (MacKay's updates) switches off the links that are not needed.
"""

import torch

_ITERATIONS = 40
_WHITENING_SHRINKAGE = 3.0
_UNEXPLAINED = 1e-3


def link_strengths(by_token: torch.Tensor, by_position: torch.Tensor, views: int = 1) -> torch.Tensor:
    """A (token, position) table: near 1 where the token likely stands there, and near 0 elsewhere.

    The rows may hold several views of the occurrences side by side.
    """
    parts = torch.cat([by_token, -by_position]).double().chunk(views, 1)
    tokens, rows = len(by_token), torch.cat([_whitened(part) for part in parts], 1)
    covariance = rows @ rows.T
    energy = covariance.diag() + 1e-12 * covariance.diag().max()

    def along_links(matrix: torch.Tensor) -> torch.Tensor:
        own = matrix.diag()
        return own[:tokens, None] + own[None, tokens:] - 2 * matrix[:tokens, tokens:]

    variance = torch.minimum(energy[:tokens, None], energy[None, tokens:]) / 20
    for _ in range(_ITERATIONS):
        laplacian = torch.diag(torch.cat([variance.sum(1), variance.sum(0)]) + _UNEXPLAINED * energy)
        laplacian[:tokens, tokens:], laplacian[tokens:, :tokens] = -variance, -variance.T
        precision = torch.linalg.inv(laplacian)
        variance = variance * along_links(precision @ covariance @ precision) / along_links(precision)
    return variance * along_links(precision)


def _whitened(rows: torch.Tensor) -> torch.Tensor:
    """Damps the directions that all occurrences share, which would pass for links."""
    unit = torch.nn.functional.normalize(rows, dim=1)
    moments = unit.T @ unit
    values, directions = torch.linalg.eigh(moments / (moments.diag().mean() + 1e-30))
    rows = rows @ (directions / (values.clamp_min(0) + _WHITENING_SHRINKAGE).sqrt())
    return rows / rows.norm(dim=1).mean()
