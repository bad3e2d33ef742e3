"""Additive noise."""

import math
from typing import Literal

import torch
from pydantic import Field

from fedsim import Defense, Signal, Strength, Tensors, View, secure_normal, secure_rng_from


class Noise(Defense):
    """Adds independent noise of standard deviation `sigma` to every entry. It gives no epsilon."""

    sigma: float = Field(1e-3, ge=0)
    distribution: Literal["gaussian", "laplace"] = "gaussian"
    strength = Strength("sigma", 1e-6, 1e-1)

    def protect(self, update: Tensors, generator: torch.Generator) -> Tensors:
        return {name: self._draw(tensor, generator).add_(tensor) for name, tensor in update.items()}

    def _draw(self, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        if self.distribution == "gaussian":
            return secure_normal(like, generator).mul_(self.sigma)
        drawn = secure_rng_from(generator).laplace(0, self.sigma / math.sqrt(2), tuple(like.shape))
        return torch.from_numpy(drawn).to(like)

    def allow_for(self, view: View) -> View:
        return view.with_noise(self.sigma)

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal:
        # Laplace noise lets through twice the information of Gaussian noise of its variance.
        return signal.with_noise(self.sigma**2 / (2 if self.distribution == "laplace" else 1))
