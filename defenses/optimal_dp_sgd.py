"""The DP-SGD variant of optimal noise (Chen, Gursoy and Lei, 2024)."""

import torch
from pydantic import Field

from defenses._optimal.moments import Moments
from defenses._optimal.noise import ShapedNoise
from fedsim import Signal, Tensors, View, secure_normal


class OptimalDpSgd(ShapedNoise):
    """Clamps each entry of the gradient and adds optimal noise. Despite its name, it gives no epsilon."""

    threshold: float = Field(0.01, gt=0)

    def change(self, gradient: Tensors, moments: Moments, generator: torch.Generator) -> None:
        deviation = self.deviations(moments)
        for name, tensor in gradient.items():
            noise = secure_normal(tensor, generator).mul_(deviation(name).to(tensor))
            if self.calibration == "private_batch":
                # As in the paper. The lack of noise shows which entries the batch saturates.
                noise.masked_fill_(tensor.abs() >= self.threshold, 0)
            tensor.clamp_(-self.threshold, self.threshold).add_(noise)

    def allow_for(self, view: View) -> View | None:
        noisy = super().allow_for(view)
        return noisy and noisy.imitating(lambda name, guess: guess.clamp(-self.threshold, self.threshold))

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal | None:
        if signal.training.steps > 1:
            return None
        free = signal.keeping({name: tensor.abs() < self.threshold for name, tensor in signal.update.items()})
        clamped = {
            name: tensor.clamp(-self.threshold, self.threshold) for name, tensor in signal.update.items()
        }
        return super().linearise(free.replace(update=clamped), generator)
