"""Several captures as one target, so that each step's many small operations are done once for all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from attacks._engine.low_rank import LowRank
from attacks._engine.metrics import Weights
from attacks._engine.target import Target
from fedsim import Tensors

# A larger matrix is worth an operation of its own, and too costly to copy.
_MOST_ENTRIES_COPIED = 1 << 17


@dataclass(frozen=True)
class _Dense:
    matrices: torch.Tensor

    def times(self, rows: torch.Tensor, transposed: bool) -> torch.Tensor:
        return rows @ (self.matrices.mT if transposed else self.matrices)


class TargetStack:
    """Stands in for a Target, with a first axis that has one entry a guess."""

    norm = imitate = None

    def __init__(self, targets: Sequence[Target]) -> None:
        first = targets[0]
        like = next(iter(first.tensors.values()))
        self.known: Tensors = {}
        self.weights = {
            name: _weights([each.weights[name] for each in targets], like) for name in first.matrices
        }
        self.energy = {
            name: like.new_tensor([each.energy[name] for each in targets]) for name in first.matrices
        }
        self.tensors = {
            name: torch.stack([each.tensors[name] for each in targets])
            for name in first.matrices
            if not _are_low_rank(targets, name)
        }
        self.matrices = {
            name: _Dense(self.tensors[name])
            if name in self.tensors
            else _stacked([each.matrices[name] for each in targets])
            for name in first.matrices
        }
        vectors = [each.vectors for each in targets if each.vectors]
        weights: list = [torch.stack(part) for part in zip(*(each.weights for each in vectors), strict=True)]
        self.vectors = first.vectors and replace(
            first.vectors,
            values=torch.stack([each.values for each in vectors]),
            energy=torch.stack([each.energy for each in vectors]),
            weights=Weights(*weights),
        )

    @staticmethod
    def can_hold(targets: Sequence[Target]) -> bool:
        first = targets[0]
        return all(
            target.norm is None
            and not (target.known or target.imitate)
            and target.weights.keys() == first.weights.keys()
            for target in targets
        ) and all(
            _are_low_rank(targets, name) or first.tensors[name].numel() <= _MOST_ENTRIES_COPIED
            for name in first.matrices
        )

    def by_entry(self, name: str) -> bool:
        return bool(self.weights[name].absolute)

    def as_sent(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def _weights(parts: Sequence[Weights], like: torch.Tensor) -> Weights:
    """Only a cosine's weights depend on the capture."""
    constant, _, _, cosine = like.new_tensor(parts).T
    return parts[0]._replace(constant=constant, cosine=cosine)


def _are_low_rank(targets: Sequence[Target], name: str) -> bool:
    return all(isinstance(each.matrices[name], LowRank) for each in targets)


def _stacked(matrices: list) -> LowRank:
    rank = max(len(each.right) for each in matrices)
    return LowRank(
        torch.stack([F.pad(each.left, (0, rank - len(each.right))) for each in matrices]),
        torch.stack([F.pad(each.right, (0, 0, 0, rank - len(each.right))) for each in matrices]),
    )
