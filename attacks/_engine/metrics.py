"""The distances between a guess's gradient and the captured one. Each is a sum over tensors."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fedsim import Tensors

# Keeps a zero gradient from dividing by zero. Its power -3/2 must still fit in a float32.
_TINY = 1e-24


class Weights(NamedTuple):
    """One tensor's part in a distance, or several tensors' as vectors.

    The part is `constant + squared * |g - G|^2 + absolute * |g - G|_1 - cosine * <g, G> / |g|`.
    """

    constant: float
    squared: float
    absolute: float
    cosine: float


@dataclass(frozen=True)
class Squared:
    """DLG's squared L2 distance, and with `l1_weight` TAG's."""

    l1_weight: float = 0.0
    # As in the TAG paper: more L1 near the input. The mean over tensors stays `l1_weight`.
    l1_by_layer: bool = False

    def weigh(self, energy: dict[str, float], noise_energy: dict[str, float]) -> dict[str, Weights]:
        count = len(energy)
        factors = [2 * (count - depth) / (count + 1) if self.l1_by_layer else 1.0 for depth in range(count)]
        return {
            name: Weights(0, 1, self.l1_weight * factor, 0)
            for name, factor in zip(energy, factors, strict=True)
        }


@dataclass(frozen=True)
class Cosine:
    """LAMP's mean over tensors of 1 - cosine."""

    def weigh(self, energy: dict[str, float], noise_energy: dict[str, float]) -> dict[str, Weights]:
        """A tensor counts by the share of it that is signal, and its cosine by how high that can get.

        Without noise all shares are 1. A tensor of zeros, such as LoRA's A in round 1, has no direction.
        """
        signal = {
            name: max(1 - noise_energy.get(name, 0.0) / total, 1e-3)
            for name, total in energy.items()
            if total > 0
        }
        whole = sum(signal.values())
        return {
            name: Weights(share / whole, 0, 0, (share / energy[name]) ** 0.5 / whole)
            for name, share in signal.items()
        }


Metric = Squared | Cosine


def energies(tensors: Tensors) -> dict[str, float]:
    return {name: float(tensor.norm(dim=-1).double().square().sum()) for name, tensor in tensors.items()}


def from_products(
    weights: Weights, energy: float | torch.Tensor, dot: torch.Tensor, square: torch.Tensor
) -> torch.Tensor:
    """A part without its L1 term, from <g, G> and |g|^2."""
    squared = weights.squared * (square - 2 * dot + energy)
    return weights.constant + squared - weights.cosine * dot * (square + _TINY).rsqrt()


def grad_of_products(
    weights: Weights, dot: torch.Tensor, square: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """(a, b) such that the gradient of `from_products` with respect to g is a * G + b * g."""
    inverse = (square + _TINY).rsqrt()
    cosine = weights.cosine * inverse
    return -2 * weights.squared - cosine, 2 * weights.squared + cosine * (dot * inverse) * inverse
