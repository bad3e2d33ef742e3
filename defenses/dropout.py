"""Dropout as a defense."""

from types import MappingProxyType

import torch
from pydantic import Field

from fedsim import Client, Defense, Signal, Strength, Training, View


class Dropout(Defense):
    """Sets the rate of every dropout layer, whatever the config's `dropout` says."""

    rate: float = Field(0.3, ge=0, lt=1)
    strength = Strength("rate", 0.1, 0.7)
    plain_training = MappingProxyType({"dropout": None})

    def configure(self, training: Training, client: Client) -> Training:
        return training.replace(dropout=self.rate)

    def allow_for(self, view: View) -> View:
        return view.replace(dropout=self.rate > 0)

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal:
        return signal
