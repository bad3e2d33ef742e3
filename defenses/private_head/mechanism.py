"""The only way from the records to the head: sums of clipped contributions, with noise."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from fedsim import Batch, Model, add_secure_noise, trained_tensors

# Shares are floats that sum to 1.
_ROUNDING = 1e-9


class Mechanism:
    """One round's Gaussian mechanism, released in parts.

    A part with a share s has the noise multiplier `noise / sqrt(s)`. Parts whose shares sum to 1 are together
    exactly as private as one release with the multiplier `noise`, even if each depends on the earlier ones.
    """

    def __init__(self, noise: float, generator: torch.Generator) -> None:
        self.noise, self._generator, self._left = noise, generator, 1.0

    def release(
        self, contributions: Iterable[torch.Tensor], like: torch.Tensor, share: float
    ) -> torch.Tensor:
        """The noisy sum of all rows, each clipped to a norm of 1. A row is all that one person adds."""
        self._left -= share
        if self._left < -_ROUNDING:
            raise RuntimeError("the round's releases exceed its budget.")
        total = like.new_zeros(like.numel())
        for rows in contributions:
            total += clipped_sum(rows)
        return add_secure_noise(total, self.noise / share**0.5, self._generator).view_as(like)


def clipped_sum(rows: torch.Tensor) -> torch.Tensor:
    norms = rows.norm(dim=1)
    # A server could choose weights that overflow on one record alone, and learn of it from the failure.
    if not (is_finite := norms.isfinite()).all():
        rows, norms = rows[is_finite], norms[is_finite]
    return norms.clamp_min(1).reciprocal() @ rows


def mean_release(model: Model, batch: Batch, mechanism: Mechanism, shares: Sequence[float]) -> None:
    """Release the people's gradients once for each share, and set `.grad` to the weighted mean."""
    (tensor,) = trained_tensors(model).values()
    people = batch.rows_by_person()

    def gradients() -> Iterator[torch.Tensor]:
        for rows in people:
            yield torch.autograd.grad(batch[rows].record_losses(model).sum(), tensor)[0].view(1, -1)

    # Kept sparse, since each canary has a gradient as long as the number of canaries.
    kept = [each.to_sparse() for each in gradients()]
    releases = [
        share * mechanism.release(map(torch.Tensor.to_dense, kept), tensor, share) for share in shares
    ]
    tensor.grad = torch.stack(releases).sum(0)
