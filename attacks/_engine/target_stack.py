"""Several captures as one target, so that each step's many small operations are done once for all."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from attacks._engine.low_rank import LowRank
from attacks._engine.metrics import Weights
from attacks._engine.target import Target


class TargetStack:
    """Stands in for a Target, with a first axis that has one entry a guess."""

    norm = None

    def __init__(self, targets: Sequence[Target]) -> None:
        first = targets[0]
        like = next(iter(first.tensors.values()))
        self.weights = {
            name: Weights(*like.new_tensor([each.weights[name] for each in targets]).T)
            for name in first.matrices
        }
        self.energy = {
            name: like.new_tensor([each.energy[name] for each in targets]) for name in first.matrices
        }
        self.matrices = {name: _stacked([each.matrices[name] for each in targets]) for name in first.matrices}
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
        return all(
            each.norm is None
            and each.weights.keys() == targets[0].weights.keys()
            and not any(map(each.by_entry, each.weights))
            and all(isinstance(matrix, LowRank) for matrix in each.matrices.values())
            for each in targets
        )

    def as_sent(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def _stacked(matrices: list) -> LowRank:
    rank = max(len(each.right) for each in matrices)
    return LowRank(
        torch.stack([F.pad(each.left, (0, rank - len(each.right))) for each in matrices]),
        torch.stack([F.pad(each.right, (0, 0, 0, rank - len(each.right))) for each in matrices]),
    )
