"""Gradient pruning."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field

from fedsim import Defense, Strength, Tensors, View

# Where later noise has filled the zeros in, entries this many deviations from zero are taken as kept.
_CLEAR_OF_NOISE = 3


class Prune(Defense):
    """Zeroes a share of the update's entries: at random, as FedAttack does, or the smallest of all."""

    ratio: float = Field(0.9, ge=0, lt=1)
    method: Literal["random", "magnitude"] = "random"
    strength = Strength("ratio", 0.5, 0.999)

    def protect(self, update: Tensors, generator: torch.Generator) -> Tensors:
        if self.method == "random":
            return {
                name: torch.rand(tensor.shape, generator=generator)
                .ge_(self.ratio)
                .mul_(tensor)
                # A product would leave -0.0, and with it the sign of every pruned entry.
                .add_(0.0)
                for name, tensor in update.items()
            }
        largest_dropped = self._largest_dropped(update)
        return {
            name: torch.nn.functional.hardshrink(tensor, largest_dropped) for name, tensor in update.items()
        }

    def _largest_dropped(self, update: Tensors) -> float:
        sizes = torch.cat([tensor.flatten() for tensor in update.values()]).abs_().numpy()
        dropped = round(self.ratio * len(sizes))
        if not dropped:
            return 0.0
        # Non-negative floats sort as their bits do, and NumPy selects integers faster.
        sizes.view(np.dtype(f"i{sizes.itemsize}")).partition(dropped - 1)
        return float(sizes[dropped - 1])

    def allow_for(self, view: View) -> View:
        known = {
            name: (tensor.abs() > _CLEAR_OF_NOISE * view.noise.get(name, 0.0)) & view.known.get(name, True)
            for name, tensor in view.update.items()
        }
        return view.replace(known=known)
