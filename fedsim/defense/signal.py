"""An update to first order: its value, its change along one probe, and the noise on it."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from fedsim.base.tensors import Tensors, total_norm
from fedsim.training.settings import Training

if TYPE_CHECKING:
    from fedsim.defense.agreed import AgreedModel

Variance = float | torch.Tensor


@dataclass(frozen=True)
class Signal:
    """An update to first order. `linearise` gets its input's and returns its output's.

    Args:
        update, change, variance: Its value, its change along one probe, and its noise.
        training, model: The public settings.
    """

    update: Tensors
    change: Tensors
    variance: Mapping[str, Variance] = field(default_factory=dict)
    training: Training = field(default_factory=Training)
    model: "AgreedModel | None" = None

    def replace(self, **changes: Any) -> "Signal":
        return dataclasses.replace(self, **changes)

    def with_noise(self, variance: float | Mapping[str, Variance]) -> "Signal":
        """Add independent noise."""
        added = variance if isinstance(variance, Mapping) else dict.fromkeys(self.update, variance)
        return self.replace(variance={name: self.variance.get(name, 0.0) + added[name] for name in added})

    def keeping(self, kept: Tensors) -> "Signal":
        """Multiply by masks."""
        update, change = (
            {name: part[name] * kept[name] for name in part} for part in (self.update, self.change)
        )
        return self.replace(update=update, change=change)

    def scaled(self, factor: float) -> "Signal":
        """Multiply by a number."""
        update, change = ({name: part[name] * factor for name in part} for part in (self.update, self.change))
        variance = {name: value * factor**2 for name, value in self.variance.items()}
        return self.replace(update=update, change=change, variance=variance)

    def plus(self, other: "Signal | None") -> "Signal":
        if other is None:
            return self
        update = {name: tensor + other.update[name] for name, tensor in self.update.items()}
        change = {name: tensor + other.change[name] for name, tensor in self.change.items()}
        summed = self.replace(update=update, change=change)
        return summed.with_noise(other.variance) if other.variance else summed

    def clipped(self, max_norm: float) -> "Signal":
        """Clip the L2 norm.

        While the clip acts, a change along the update itself is lost.
        """
        noise = sum(
            float(torch.as_tensor(value).mean()) * self.update[name].numel()
            for name, value in self.variance.items()
        )
        square = total_norm(self.update) ** 2 + noise
        if square <= max_norm**2:
            return self
        along = sum(float((self.update[name] * self.change[name]).sum()) for name in self.update) / square
        change = {name: self.change[name] - along * self.update[name] for name in self.update}
        return self.replace(change=change).scaled(max_norm / math.sqrt(square))
