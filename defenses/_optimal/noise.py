"""Noise whose size differs from entry to entry."""

from collections.abc import Callable

import torch
from pydantic import Field

from defenses._optimal.base import Calibrated
from defenses._optimal.moments import Moments
from fedsim import Signal, Strength, Tensors, View, secure_normal


class ShapedNoise(Calibrated):
    # The isotropic noise that costs training as much.
    sigma: float = Field(1e-3, gt=0)
    # Bounds on an entry's deviation, as multiples of sigma. An entry without noise would be read exactly.
    floor: float = Field(0.1, gt=0, le=1)
    ceiling: float = Field(100.0, ge=1)
    strength = Strength("sigma", 1e-6, 1e-1)

    def deviations(self, moments: Moments) -> Callable[[str], torch.Tensor]:
        return moments.deviations(self.sigma, self.floor, self.ceiling)

    def change(self, gradient: Tensors, moments: Moments, generator: torch.Generator) -> None:
        deviation = self.deviations(moments)
        for name, tensor in gradient.items():
            tensor.addcmul_(secure_normal(tensor, generator), deviation(name).to(tensor))

    def allow_for(self, view: View) -> View | None:
        mean_of = view.training.steps**0.5
        if self.calibration == "private_batch":
            # The scales are secret. They still show in the noise, and `token_set` reads the batch from that.
            return view.with_noise(self.sigma / mean_of).replace(noise_shape=lambda name: torch.ones(()))
        if (moments := self.public_moments(view.model)) is None:
            return None
        deviation = self.deviations(moments)
        sizes = {name: float(deviation(name).square().mean().sqrt()) for name in view.update}
        noisy = view.with_noise({name: size / mean_of for name, size in sizes.items()})
        return noisy.replace(noise_shape=lambda name: deviation(name) / sizes[name])

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal | None:
        if (moments := self.public_moments(signal.model)) is None:
            return None
        deviation = self.deviations(moments)
        return signal.with_noise(
            {name: deviation(name).square() / signal.training.steps for name in signal.update}
        )
