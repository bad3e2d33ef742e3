"""The captured gradient, prepared for matching."""

from dataclasses import dataclass

import torch

from attacks._engine.guess import Frame
from attacks._engine.low_rank import factorise
from attacks._engine.matmul import FixedMatrix
from attacks._engine.metrics import Metric, Squared, Weights, energies, from_products
from fedsim import NotApplicable, View


class Target:
    def __init__(
        self, view: View, metric: Metric, device: torch.device, dtype: torch.dtype | None = None
    ) -> None:
        # The word table's gradient has no counterpart in a guess made of vectors.
        tensors = {
            name: tensor.to(device)
            for name, tensor in view.update.items()
            if name not in (view.family.word_table, view.family.relative_table)
            and not view.family.has_no_gradient(name)
        }
        self.known = {name: mask.to(device) for name, mask in view.known.items() if name in tensors}
        for name in self.known:
            if tensors[name].count_nonzero() > (tensors[name] * self.known[name]).count_nonzero():
                tensors[name] = tensors[name] * self.known[name]
        self.energy = energies(tensors)
        if not any(self.energy.values()):
            raise NotApplicable("the update is all zeros, so there is nothing to match.")
        entries = {
            name: int(self.known[name].sum()) if name in self.known else tensors[name].numel()
            for name in tensors
        }
        noise_energy = {name: view.noise.get(name, 0.0) ** 2 * entries[name] for name in tensors}
        self.weights = metric.weigh(self.energy, noise_energy)
        self.tensors = {name: tensors[name] for name in self.weights}
        self.imitate = view.imitate
        self.matrices = {
            name: (None if self.by_entry(name) else factorise(tensor)) or FixedMatrix(tensor, dtype)
            for name, tensor in self.tensors.items()
            if tensor.dim() == 2
        }
        # The norm that a guess's gradient is scaled to. A cosine needs none.
        self.norm: float | None = None
        if view.unknown_scale and isinstance(metric, Squared) and not view.imitate:
            total = sum(self.energy.values())
            self.norm = max(total - sum(noise_energy.values()), 1e-3 * total) ** 0.5
        # The distance of a guess whose gradient is zero, against which "none left" is measured.
        self.full_distance = sum(
            part.constant
            + part.squared * self.energy[name]
            + (part.absolute and part.absolute * float(tensors[name].abs().sum()))
            for name, part in self.weights.items()
        )
        # Allowing for noise lets a cosine overshoot what the truth would reach.
        self.never_negative = not view.noise
        self.vectors = _Vectors.of(self)

    def by_entry(self, name: str) -> bool:
        """Whether the distance looks at single entries of this tensor."""
        return bool(self.weights[name].absolute) or name in self.known or self.imitate is not None

    def as_sent(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        """A guess's gradient as the defenses would have left it."""
        gradient = self.imitate(name, gradient) if self.imitate else gradient
        return gradient * self.known[name] if name in self.known else gradient


@dataclass(frozen=True)
class _Vectors:
    """The biases and LayerNorm tensors end to end, so that all take a few operations between them."""

    names: list[str]
    values: torch.Tensor
    # For each entry, which tensor it belongs to.
    owner: torch.Tensor
    energy: torch.Tensor
    weights: Weights

    @classmethod
    def of(cls, target: Target) -> "_Vectors | None":
        names = [name for name in target.tensors if name not in target.matrices]
        if not names:
            return None
        values = torch.cat([target.tensors[name] for name in names])
        sizes = torch.tensor([len(target.tensors[name]) for name in names], device=values.device)
        weights = Weights(*values.new_tensor([target.weights[name] for name in names]).T)
        energy = values.new_tensor([target.energy[name] for name in names])
        return cls(names, values, torch.repeat_interleave(sizes), energy, weights)

    def distance(self, vectors: torch.Tensor) -> torch.Tensor:
        dots, squares = self._sums(vectors * self.values), self._sums(vectors.square())
        smooth = from_products(self.weights, self.energy, dots, squares)
        return (smooth + self.weights.absolute * self._sums((vectors - self.values).abs())).sum(1)

    def _sums(self, entries: torch.Tensor) -> torch.Tensor:
        return entries.new_zeros(len(entries), len(self.names)).index_add(1, self.owner, entries)


@dataclass(frozen=True, eq=False)
class Problem:
    target: Target
    frame: Frame
