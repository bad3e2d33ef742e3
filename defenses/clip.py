"""Clipping the whole update."""

import torch
from pydantic import Field

from fedsim import Defense, Signal, Strength, Tensors, View, total_norm


class Clip(Defense):
    """Scales the update down until its L2 norm, over all tensors, is at most `max_norm`."""

    max_norm: float = Field(1.0, gt=0)
    strength = Strength("max_norm", 10.0, 1e-3)

    def protect(self, update: Tensors, generator: torch.Generator) -> Tensors:
        factor = self.max_norm / max(total_norm(update), self.max_norm)
        return {name: tensor * factor for name, tensor in update.items()}

    def allow_for(self, view: View) -> View:
        return view.replace(unknown_scale=True)

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal:
        return signal.clipped(self.max_norm)
