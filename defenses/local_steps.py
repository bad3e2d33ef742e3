"""Local aggregation."""

from types import MappingProxyType

import torch
from pydantic import Field

from fedsim import Client, Defense, Refusal, Signal, Strength, Training, View


class LocalSteps(Defense):
    """Takes several optimiser steps, each on a batch of its own, before one upload."""

    steps: int = Field(5, ge=1)
    strength = Strength("steps", 2, 50)
    plain_training = MappingProxyType({"steps": 1})

    def configure(self, training: Training, client: Client) -> Training:
        if training.steps != 1 or training.sampling == "epochs":
            raise Refusal("training.steps or training.epochs is set as well. Keep one of the two.")
        return training.replace(steps=self.steps)

    def allow_for(self, view: View) -> View:
        # The reply states the steps, and attacks look for that many batches.
        return view

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal:
        return signal
