"""The paper's network: f(x) = mean_j activation(w_j . x) + bias, under the squared loss."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment

Activation = Callable[[torch.Tensor], torch.Tensor]
ACTIVATIONS: dict[str, Activation] = {
    "cubic": lambda z: z**2 + z**3,
    "relu": F.relu,
    "leaky_relu": lambda z: F.leaky_relu(z, 0.2),
    "gelu": F.gelu,
    "elu": F.elu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "linear": lambda z: z,
    "quadratic": torch.square,
}


@dataclass(frozen=True)
class Problem:
    weights: torch.Tensor
    activation: Activation
    # Unit vectors, one a row, and their targets of 1 or -1.
    inputs: torch.Tensor
    targets: torch.Tensor
    # A large one keeps the residuals positive and alike, so that no input vanishes from the gradient.
    bias: float = 30.0

    @classmethod
    def random(
        cls, activation: str, width: int, dimension: int, batch: int, seed: int, bias: float = 30.0
    ) -> "Problem":
        generator = torch.Generator().manual_seed(seed)
        inputs = F.normalize(torch.randn(batch, dimension, generator=generator).double(), dim=1)
        targets = torch.randint(2, (batch,), generator=generator).double() * 2 - 1
        weights = torch.randn(width, dimension, generator=generator).double()
        return cls(weights, ACTIVATIONS[activation], inputs, targets, bias)

    def record_gradients(self, inputs: torch.Tensor, outer: torch.Tensor | None = None) -> torch.Tensor:
        """Each input's gradient for the outer weights, which start at one over the width."""
        hidden = self.activation(inputs @ self.weights.T)
        outputs = hidden.mean(1) if outer is None else hidden @ outer
        return (outputs + self.bias - self.targets)[:, None] * hidden

    def gradient(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.record_gradients(inputs).sum(0)

    def inner_gradient(self) -> torch.Tensor:
        weights = self.weights.clone().requires_grad_()
        with torch.enable_grad():
            residuals = self.activation(self.inputs @ weights.T).mean(1) + self.bias - self.targets
            return torch.autograd.grad(residuals.square().sum() / 2, weights)[0]


def error_up_to_order(truth: torch.Tensor, recovered: torch.Tensor) -> float:
    """The root mean square distance under the best pairing."""
    squares = torch.cdist(truth, recovered).square()
    return float(squares[linear_sum_assignment(squares.numpy())].mean().sqrt())
