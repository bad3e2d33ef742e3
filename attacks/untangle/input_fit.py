"""Placement from the first layer's inputs, where dropout or pruning has added noise to them.

Each input is a word plus a position, so the covariance of the gradient's rows is a sum over the pairs that
occur, plus noise. Sparse Bayesian learning finds those pairs, as `fit_links` does for the embedding tables.
"""

import torch
from torch.linalg import solve_triangular

from attacks._engine.occurrences import Links
from attacks._engine.spectra import gram_eigh
from attacks.untangle.gradients import Gradients

_WARM_UP, _ITERATIONS = 4, 25
_SHRINKAGE, _MIN_NOISE_RATIO = 0.5, 1e-3


def links_from_inputs(gradients: Gradients, words: torch.Tensor, longest: int, known: torch.Tensor) -> Links:
    """Links between tokens and positions, for the occurrences whose inputs are not `known`."""
    encoder, bias = gradients.encoder, gradients.encoder.norm_bias.double()
    readers = list(filter(gradients.has, encoder.readers))
    rest = torch.linalg.qr(torch.cat([bias[None], known]).T, mode="complete").Q[:, len(known) + 1 :]
    gradient = torch.cat([gradients.centred(layer, bias) for layer in readers])
    words, positions = encoder.as_inputs(words), encoder.as_inputs(encoder.places(longest))
    noise = (gradients.noise_ratio(readers[-1]) + _MIN_NOISE_RATIO) * (
        words.square().mean(0) + positions.square().mean(0)
    )
    links = _fitted(gradient @ rest, words @ rest, positions @ rest, (rest.T * noise) @ rest)
    by_segment = (len(encoder.segment_rows), -1)
    return Links(
        links.strengths.unflatten(1, by_segment).amax(1), links.variances.unflatten(1, by_segment).sum(1)
    )


def _fitted(
    gradient: torch.Tensor, words: torch.Tensor, positions: torch.Tensor, noise: torch.Tensor
) -> Links:
    count, atoms = len(words), torch.cat([words, positions]).float()

    def cholesky_of(variances: torch.Tensor) -> torch.Tensor:
        pairs = torch.diag(torch.cat([variances.sum(1), variances.sum(0)]))
        pairs[:count, count:], pairs[count:, :count] = variances, variances.T
        return torch.linalg.cholesky(atoms.T @ pairs @ atoms + noise.float())

    def along_pairs(columns: torch.Tensor) -> torch.Tensor:
        squares = columns.square().sum(0)
        return squares[:count, None] + squares[count:] + 2 * columns[:, :count].T @ columns[:, count:]

    variances, rows = atoms.new_full((count, len(positions)), 1 / count / len(positions)), gradient.float().T
    for iteration in range(_WARM_UP + _ITERATIONS):
        factor = cholesky_of(variances)
        white_atoms, white_rows = (
            solve_triangular(factor, matrix, upper=False) for matrix in (atoms.T, rows)
        )
        if iteration in (0, _WARM_UP):
            sizes = white_rows.norm(dim=0).clamp_min(1e-30)
            rows, white_rows = rows / sizes, white_rows / sizes
        if iteration == _WARM_UP:
            # Whiten the rows, or their common directions would be mistaken for occurrences.
            values, directions = gram_eigh(white_rows.T)
            white_rows = directions * (values / (values + _SHRINKAGE * values.mean())).sqrt()
            rows = factor @ white_rows
        expected = along_pairs(white_atoms)
        variances = variances * along_pairs(white_rows.T @ white_atoms).clamp_min(0) / expected
        variances /= variances.sum()
    return Links((variances * expected).nan_to_num(0).clamp(0, 1), variances.nan_to_num(0))
