"""A client's check on the model that it is sent."""

from collections.abc import Mapping

import torch
from pydantic import Field

from fedsim import Defense, Refusal, Signal, Tensors, View, family_among


class Guard(Defense):
    """Refuses to train a model whose architecture has changed or whose head is implausible."""

    # In trained BERT heads, weights and biases stay well below 1.
    max_weight: float = Field(5.0, gt=0)

    def admit(self, weights: Tensors, agreed: Mapping[str, tuple[int, ...]]) -> None:
        for name in sorted(weights.keys() | agreed.keys()):
            sent = tuple(weights[name].shape) if name in weights else None
            if sent != agreed.get(name):
                raise Refusal(
                    f"the server changed the architecture: {name} has the shape {sent}, not"
                    f" {agreed.get(name)}."
                )
        family = family_among(weights)
        for name, tensor in weights.items():
            if not family.is_in_head(name):
                continue
            if not (largest := float(tensor.abs().max())) <= self.max_weight:
                raise Refusal(
                    f"the head is implausible: {name} holds {largest:.3g}, past max_weight"
                    f" {self.max_weight:g}."
                )
            if tensor.dim() == 2 and not family.is_in_adapter(name) and not tensor.any(1).all():
                raise Refusal(f"the head is implausible: a row of {name} is all zeros.")

    def allow_for(self, view: View) -> View:
        return view

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal:
        return signal
