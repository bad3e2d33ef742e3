"""Quantisation."""

import math

import torch
from pydantic import Field

from defenses._compression import Compression
from fedsim import Strength, Tensors, View


class Quantize(Compression):
    """Rounds each tensor to evenly spaced levels around zero. One bit keeps only the signs.

    Values travel as floats, so that any strategy can average them.
    """

    bits: int = Field(8, ge=1, le=16)
    strength = Strength("bits", 16, 1)

    def compress(self, update: Tensors, generator: torch.Generator) -> Tensors:
        return {name: self._quantize(tensor) for name, tensor in update.items()}

    def _quantize(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.bits == 1:
            # The mean size keeps the step that the server takes about as long as it was.
            size = tensor.abs().sum() / tensor.count_nonzero().clamp_min(1)
            return tensor.sign().mul_(size)
        step = self._step(tensor) or 1.0
        # Adding zero turns -0.0 into 0.0, or an entry rounded away would still show its sign.
        return (tensor / step).round_().mul_(step).add_(0.0)

    def _step(self, tensor: torch.Tensor) -> float:
        """The largest entry is a level, so the step can be read from the input or the output alike."""
        lowest, highest = tensor.aminmax()
        return max(-float(lowest), float(highest)) / (2 ** (self.bits - 1) - 1)

    def allow_for(self, view: View) -> View:
        if self.bits == 1:
            return view.with_signs_only()
        steps = {name: self._step(tensor) for name, tensor in view.update.items()}
        # An entry rounded to zero is shrunk and not noisy, so coarse levels are matched on the others.
        coarse = {
            name: (tensor != 0) & view.known.get(name, True)
            for name, tensor in view.update.items()
            if 2 * tensor.count_nonzero() < tensor.numel()
        }
        noisy = view.with_noise({name: step / math.sqrt(12) for name, step in steps.items()})
        return noisy.replace(known={**view.known, **coarse})
