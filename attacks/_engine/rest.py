"""The gradient of the records that stay as they are, while variants of one other record are scored."""

import torch

from attacks._engine.distance import Gradients
from attacks._engine.matmul import product
from attacks._engine.metrics import from_products
from attacks._engine.target import Target


class Rest:
    """A batch's gradient is the sum of its records', so only the one that changes needs the model."""

    def __init__(self, target: Target, gradients: Gradients) -> None:
        """`gradients` is of one guess."""
        self.target, self.vectors = target, gradients.vectors
        self.matrices = {
            name: product(left.mT, right)[0]
            for name, (left, right) in gradients.factors.items()
            if name in target.matrices
        }
        self.dots = {
            name: torch.linalg.vecdot(matrix, target.tensors[name]).sum()
            for name, matrix in self.matrices.items()
        }
        self.squares = {name: matrix.norm(dim=1).square().sum() for name, matrix in self.matrices.items()}

    @staticmethod
    def can_hold(target: Target) -> bool:
        return target.norm is None and not any(map(target.by_entry, target.weights))

    def distances(self, gradients: Gradients) -> torch.Tensor:
        """The whole batch's distance for each guess at the one record, without a gradient."""
        target, parts = self.target, []
        for name, rest in self.matrices.items():
            left, right = gradients.factors[name]
            dot = (target.matrices[name].times(left, transposed=False) * right).sum((1, 2))
            shared = (left @ rest * right).sum((1, 2))
            square = (left @ left.mT * (right @ right.mT)).sum((1, 2)) + 2 * shared + self.squares[name]
            parts.append(
                from_products(target.weights[name], target.energy[name], dot + self.dots[name], square)
            )
        if vectors := target.vectors:
            parts.append(
                vectors.distance(
                    torch.cat([gradients.vectors[name] + self.vectors[name] for name in vectors.names], 1)
                )
            )
        return torch.stack(parts).sum(0)
