"""Optimal gradient pruning (Chen, Gursoy and Lei, 2024)."""

import torch
from pydantic import Field

from defenses._optimal.base import Calibrated
from defenses._optimal.moments import Moments
from defenses.prune import Prune
from fedsim import Signal, Strength, Tensors, View


class OptimalPrune(Calibrated):
    """Zeroes the entries that tell the most for what they are worth to training."""

    # The share of the gradient's expected squared norm that is given up.
    cost: float = Field(0.1, gt=0, lt=1)
    strength = Strength("cost", 0.01, 0.99)

    def change(self, gradient: Tensors, moments: Moments, generator: torch.Generator) -> None:
        kept = moments.kept(self.cost)
        for name, tensor in gradient.items():
            tensor.masked_fill_(~kept(name).to(tensor.device), 0)

    def allow_for(self, view: View) -> View:
        return Prune().allow_for(view)

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal | None:
        if (moments := self.public_moments(signal.model)) is None or signal.training.steps > 1:
            return None
        kept = moments.kept(self.cost)
        return signal.keeping({name: kept(name) for name in signal.update})
