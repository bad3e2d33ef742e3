"""Symmetric eigendecompositions, always computed in float64.

Gradients have low rank, and CUDA's float32 solver may not converge on their many near-zero eigenvalues.
"""

from typing import NamedTuple

import torch

_ROWS_AT_ONCE = 4096


class Spectrum(NamedTuple):
    """Eigenvalues in ascending order and eigenvectors as columns, in the input's dtype."""

    values: torch.Tensor
    vectors: torch.Tensor


def eigh(symmetric: torch.Tensor) -> Spectrum:
    """The spectrum of a matrix, or of each in a batch. For a Gram matrix, `gram_eigh` is more accurate."""
    values, vectors = torch.linalg.eigh(symmetric.double())  # noqa: TID251
    return Spectrum(values.to(symmetric.dtype), vectors.to(symmetric.dtype))


def gram_eigh(rows: torch.Tensor) -> Spectrum:
    """The spectrum of `rows.mT @ rows`. Float32 would lose singular values below 3e-4 of the largest."""
    width = rows.shape[-1]
    gram = rows.new_zeros(*rows.shape[:-2], width, width, dtype=torch.float64)
    # In blocks, so that a table as long as the vocabulary is never copied whole.
    for block in map(torch.Tensor.double, rows.split(_ROWS_AT_ONCE, -2)):
        gram += block.mT @ block
    values, vectors = eigh(gram)
    return Spectrum(values.clamp_min(0).to(rows.dtype), vectors.to(rows.dtype))
