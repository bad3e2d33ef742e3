"""Gradient pruning."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field

from defenses._compression import Compression
from fedsim import Signal, Strength, Tensors, View

# Where later noise has filled the zeros in, entries this many deviations from zero are taken as kept.
_CLEAR_OF_NOISE = 3
_BINS = 1 << 15
_PIECE = 1 << 20


def _bins(values: torch.Tensor) -> torch.Tensor:
    """Non-negative floats sort as their bits do, so the leading bits serve as bins."""
    return values.abs().float().view(torch.int32).bitwise_right_shift_(16)


class Prune(Compression):
    """Zeroes a share of the update's entries: at random, as FedAttack does, or the smallest of all."""

    ratio: float = Field(0.9, ge=0, lt=1)
    method: Literal["random", "magnitude"] = "random"
    strength = Strength("ratio", 0.5, 0.999)

    def compress(self, update: Tensors, generator: torch.Generator) -> Tensors:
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
        """Counts the entries into bins and selects within one bin, so that the update is never copied."""
        pieces = [piece for tensor in update.values() for piece in tensor.flatten().split(_PIECE)]
        dropped = round(self.ratio * sum(map(len, pieces)))
        if not dropped:
            return 0.0
        counts = torch.zeros(_BINS, dtype=torch.long)
        for piece in pieces:
            counts += _bins(piece).bincount(minlength=_BINS)
        last = int((counts.cumsum(0) < dropped).sum())
        sizes = np.concatenate([piece.numpy()[_bins(piece).numpy() == last] for piece in pieces])
        rank = dropped - 1 - int(counts[:last].sum())
        return float(np.partition(np.abs(sizes), rank)[rank])

    def allow_for(self, view: View) -> View:
        known = {
            name: (tensor.abs() > _CLEAR_OF_NOISE * view.noise.get(name, 0.0)) & view.known.get(name, True)
            for name, tensor in view.update.items()
        }
        return view.replace(known=known)

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal | None:
        """The mask counts as fixed, although a mask by magnitude tells of the batch as well."""
        if self.error_feedback:
            # Later rounds send the rest, so no bound follows from one.
            return None
        ones = {name: torch.ones_like(tensor) for name, tensor in signal.update.items()}
        pruned = self.compress(ones if self.method == "random" else signal.update, generator)
        return signal.keeping({name: tensor != 0 for name, tensor in pruned.items()})
