"""For each entry of the gradient: how much it tells of the text, and how much it is worth to training."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from fedsim import Tensors

_BINS = 1 << 15


@dataclass(frozen=True)
class Moments:
    """Its tensors are built one at a time, and may be single rows that hold for every row."""

    shapes: dict[str, tuple[int, ...]]
    # Each entry's squared derivative with respect to the word vectors, and its own square.
    sensitivity: Callable[[str], torch.Tensor]
    energy: Callable[[str], torch.Tensor]

    @classmethod
    def of(cls, sensitivities: Tensors, gradient: Tensors) -> "Moments":
        shapes = {name: tuple(tensor.shape) for name, tensor in gradient.items()}
        return cls(shapes, sensitivities.__getitem__, lambda name: gradient[name].square())

    def ratio(self, name: str) -> torch.Tensor:
        """k. It is NaN for an entry that neither tells nor is worth anything."""
        return (self.sensitivity(name) / self.energy(name)).clamp_(max=1e30)

    def _weighted(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor's k, and its energy counted for every entry that it stands for."""
        for name, shape in self.shapes.items():
            energy = self.energy(name)
            yield self.ratio(name).nan_to_num_(0), energy * (torch.Size(shape).numel() / energy.numel())

    def deviations(self, sigma: float, floor: float, ceiling: float) -> Callable[[str], torch.Tensor]:
        """Variances in proportion to the root of k, at the cost to training of isotropic noise of `sigma`."""
        worth = weighted = 0.0
        for ratio, energy in self._weighted():
            worth += float(energy.sum())
            weighted += float((energy * ratio.sqrt_()).sum())
        scale = worth / weighted if weighted else 0.0

        def deviation(name: str) -> torch.Tensor:
            relative = self.ratio(name).sqrt_().mul_(scale).nan_to_num_(1.0).sqrt_()
            return relative.clamp_(floor, ceiling).mul_(sigma)

        return deviation

    def kept(self, cost: float) -> Callable[[str], torch.Tensor]:
        """Drops the entries of largest k, until that would take more than `cost` of the energy."""

        def bins(ratio: torch.Tensor) -> torch.Tensor:
            # Non-negative floats sort as their bits do.
            return ratio.float().view(torch.int32) >> 16

        energies = torch.zeros(_BINS, dtype=torch.float64)
        for ratio, energy in self._weighted():
            energies += bins(ratio).flatten().cpu().bincount(energy.flatten().cpu().double(), minlength=_BINS)
        last_kept = int((energies.flip(0).cumsum(0) > cost * energies.sum()).sum()) - 1
        return lambda name: bins(self.ratio(name).nan_to_num_(0)) <= last_kept
