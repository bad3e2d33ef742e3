"""The row space of a weight's gradient, which the true batch's activations span."""

import torch
import torch.nn.functional as F
from torch import nn

from attacks.untangle.gains import learn_gains
from attacks.untangle.gradients import Gradients, row_space

_MAX_DAMPED, _SAMPLES_PER_DAMPED = 256, 12
# Floors on the deviation of a feature, and on the variance of a principal direction.
FEATURE_FLOOR, _DIRECTION_FLOOR, _NOISY_DIRECTION_FLOOR = 0.02, 0.3, 2.0
_MEAN_KEPT = 0.03
# A direction of a distorted gradient counts half at this multiple of the mean energy.
_HALF_WEIGHT_ENERGY = 3.0


class Span:
    """One layer's observed row space, in coordinates that damp what all tokens share."""

    # Orthonormal, and the same weighted by how far each direction stands above the noise.
    basis: torch.Tensor
    rows: torch.Tensor
    # Whether it has a direction for each token. Otherwise no token lies wholly inside it.
    holds_tokens = False

    def __init__(self, gradients: Gradients, layers: list[nn.Module], typical: torch.Tensor) -> None:
        """`layers` take the activations as input, and `typical` are the activations of random records."""
        self._mean, self._scale = typical.mean(0), 1 / (typical.std(0) + FEATURE_FLOOR)
        self._find_common(typical, _DIRECTION_FLOOR, all(map(gradients.can_centre, layers)))
        adapters = gradients.adapters(layers)
        space = (
            gradients.inputs_of(layers, self._mean.double()) if adapters is None else row_space(adapters, 0)
        )
        # LayerNorm takes two directions away from a layer's outputs.
        self.holds_tokens = adapters is None and len(space.directions) < gradients.encoder.width - 2
        whitened = self._damped(space.directions * self._scale)
        factor = torch.linalg.cholesky(whitened @ whitened.T)
        self._set(torch.linalg.solve_triangular(factor, whitened, upper=False), space.signal_share)

    def units(self, activations: torch.Tensor) -> torch.Tensor:
        return F.normalize(self._damped((activations - self._mean) * self._scale), dim=1)

    def distance(self, units: torch.Tensor) -> torch.Tensor:
        return (units - units @ self.basis.T @ self.basis).norm(dim=1)

    def _set(self, basis: torch.Tensor, signal_share: torch.Tensor) -> None:
        self.basis, self.energy = basis.float(), float(signal_share.sum())
        self.rows = self.basis * signal_share.sqrt().float()[:, None]
        # The activations of certified records, which have left the search.
        self.certified_units = self.rows[:0]

    def _find_common(self, typical: torch.Tensor, floor: float, centred: bool) -> None:
        mean = typical.mean(0)
        count = min(_MAX_DAMPED, min(typical.shape) // _SAMPLES_PER_DAMPED + 1)
        _, values, self._common = torch.svd_lowrank((typical - mean) * self._scale, count, niter=1)
        variances = values**2 / len(typical) + floor
        self._damping = 1 - (variances[-1] / variances).sqrt()
        if not centred:
            # Without the bias's gradient the mean cannot be taken off, so its direction is damped instead.
            self._common = torch.linalg.qr(torch.cat([(mean * self._scale)[:, None], self._common], 1)).Q
            self._damping = F.pad(self._damping, (1, 0), value=1 - _MEAN_KEPT)
            self._mean = torch.zeros_like(mean)

    def _damped(self, rows: torch.Tensor) -> torch.Tensor:
        common = self._common.to(rows.dtype)
        return rows - (rows @ common * self._damping) @ common.T


class DistortedSpan(Span):
    """The span of a pruned or sign-only gradient. Every direction is kept, weighted by its energy."""

    def __init__(self, gradients: Gradients, layers: list[nn.Module], typical: torch.Tensor) -> None:
        self._matrix, self._typical = gradients.stacked(layers), typical
        self._signs = gradients.view.imitate is not None
        self.learn(typical[: typical.shape[1] // 3])

    def learn(self, activations: torch.Tensor) -> None:
        """Weigh the columns anew, by how well these activations explain each."""
        matrix, gains = learn_gains(self._matrix, activations, self._signs)
        self._scale = gains / (self._typical.std(0) * gains).square().mean().sqrt().clamp_min(1e-30)
        self._find_common(self._typical, _NOISY_DIRECTION_FLOOR, centred=False)
        whitened = self._damped(matrix).double()
        basis = row_space(whitened, 0).directions
        energies = (basis @ whitened.T).square().sum(1)
        self._set(basis, energies / (energies + _HALF_WEIGHT_ENERGY * energies.mean()))
