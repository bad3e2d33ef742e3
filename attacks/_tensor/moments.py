"""From the outer layer's gradient to the inputs, through Hermite moments.

Unit j's gradient is g_j = sum_i r_i activation(w_j . x_i). With Gaussian w, Stein's identity turns the mean
of g times the Hermite tensor of order p into c_p sum_i r_i x_i^(x p), whose components are the inputs.
"""

import itertools
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F

from attacks._engine.spectra import eigh, gram_eigh
from attacks._tensor.network import Activation
from fedsim import NotApplicable

_VANISHING = 1e-6
_CONTRACTIONS = 50
_MOST_ENTRIES = 1 << 22


class Recovery(NamedTuple):
    # Without a third or fourth moment, a gradient holds only the inputs' span, or only their weighted sum.
    kind: Literal["inputs", "span", "sum"]
    vectors: torch.Tensor


def hermite_coefficients(activation: Activation) -> dict[int, float]:
    """c_p, the mean of the activation's p-th derivative under a standard normal."""
    z = torch.linspace(-12, 12, 240_001, dtype=torch.float64)
    weighted = activation(z) * (-z.square() / 2).softmax(0)
    return {order: float(weighted @ torch.special.hermite_polynomial_he(z, order)) for order in (2, 3, 4)}


def tensor_attack(
    weights: torch.Tensor,
    gradient: torch.Tensor,
    activation: Activation,
    count: int,
    span: torch.Tensor | None = None,
    seed: int = 0,
) -> Recovery:
    """`weights` has standard normal rows, and the inputs have length 1.

    `span` has orthonormal rows that span the inputs. Without it, the second moment must give them.
    """
    width, dimension = weights.shape
    if not 0 < count <= dimension < width:
        raise NotApplicable(
            f"{count} inputs of dimension {dimension} cannot be told apart with {width} units."
        )
    if not (gradient.isfinite().all() and gradient.any()):
        raise NotApplicable("the gradient is all zeros, or not finite.")
    present = [order for order, value in hermite_coefficients(activation).items() if abs(value) > _VANISHING]
    design = F.pad(weights, (1, 0), value=1.0)
    linear_part = _fit(design, gradient)
    if not present:
        return Recovery("sum", linear_part[None, 1:])
    # The constant and linear parts add nothing to higher moments but variance.
    residual = gradient - design @ linear_part
    if span is None:
        if 2 not in present:
            raise NotApplicable("this activation has no second moment. Give the span of the inner gradient.")
        values, vectors = eigh(weights.T @ (residual[:, None] * weights))
        span = vectors[:, values.abs().topk(count).indices].T
    if present == [2]:
        return Recovery("span", span)
    moment = hermite_moment(weights @ span.T, residual, order=3 if 3 in present else 4)
    directions = _components(moment, torch.Generator().manual_seed(seed)) @ span
    return Recovery("inputs", _with_signs(directions, weights, gradient, activation))


def row_span(inner_gradient: torch.Tensor, count: int) -> torch.Tensor:
    """Each row of the inner layer's gradient is a mix of the inputs."""
    return gram_eigh(inner_gradient).vectors[:, -count:].flip(1).T


def hermite_moment(points: torch.Tensor, values: torch.Tensor, order: int) -> torch.Tensor:
    """The mean of each value times the Hermite tensor of its point."""
    size = points.shape[1]
    if size**order > _MOST_ENTRIES:
        raise NotApplicable(f"a moment of order {order} over {size} inputs is too large. Take fewer inputs.")
    pairs = (points[:, :, None] * points[:, None]).flatten(1)
    lower, eye = points if order == 3 else pairs, torch.eye(size, dtype=points.dtype)
    moment = ((values[:, None] * lower).T @ pairs / len(values)).view([size] * order)
    contracted = (values @ lower / len(values)).view([size] * (order - 2))
    axes = "abcd"[:order]
    for pair in map("".join, itertools.combinations(axes, 2)):
        rest = "".join(axis for axis in axes if axis not in pair)
        moment -= torch.einsum(f"{pair},{rest}->{axes}", eye, contracted)
        if order == 4 and "a" in pair:
            moment += values.mean() * torch.einsum(f"{pair},{rest}->{axes}", eye, eye)
    return moment


def _components(moment: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Two random contractions share their eigenvectors. Of several tries, the best fit is kept."""
    size, tries = len(moment), []
    slices = moment.reshape(size, size, -1)
    for _ in range(_CONTRACTIONS):
        first, second = (slices @ torch.randn(slices.shape[-1], 2, generator=generator).to(moment)).unbind(-1)
        found = F.normalize(torch.linalg.eig(first @ torch.linalg.pinv(second)).eigenvectors.real.T, dim=1)
        powers = found
        for _ in range(moment.dim() - 1):
            powers = (powers[:, :, None] * found[:, None]).flatten(1)
        tries.append((float((powers.T @ _fit(powers.T, moment.flatten()) - moment.flatten()).norm()), found))
    return min(tries, key=lambda pair: pair[0])[1]


def _with_signs(
    directions: torch.Tensor, weights: torch.Tensor, gradient: torch.Tensor, activation: Activation
) -> torch.Tensor:
    """An odd activation hides an input's sign, and its residual is then taken as positive."""
    along, against = (activation(sign * weights @ directions.T) for sign in (1, -1))
    if (along + against).std(0).max() < _VANISHING:
        flipped = _fit(F.pad(along, (0, 1), value=1.0), gradient)[:-1] < 0
    else:
        sizes = _fit(torch.cat([along, against], 1), gradient).abs().view(2, -1)
        flipped = sizes[1] > sizes[0]
    return torch.where(flipped[:, None], -directions, directions)


def _fit(design: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Least squares, of the least norm where the design has low rank."""
    squares, vectors = gram_eigh(design)
    kept = squares > torch.finfo(design.dtype).eps * len(squares) * squares[-1]
    return (vectors[:, kept] / squares[kept]) @ (vectors[:, kept].T @ (design.T @ values))
