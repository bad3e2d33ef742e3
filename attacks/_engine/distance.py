"""The distance of a stack of guesses to one target, from the factors of their gradients.

A matrix's gradient is left^T right, with one row of each factor for each token. Its inner product with the
captured G is sum(left * (right G^T)), and its squared norm is sum((left left^T) * (right right^T)). So it
need not be built, unless the distance looks at single entries or there are many tokens. Where it is built,
it is dropped again before the next.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attacks._engine.matmul import product
from attacks._engine.metrics import from_products, grad_of_products
from attacks._engine.target import Target
from attacks._engine.target_stack import TargetStack
from fedsim import Tensors

# Gradients are built for as many guesses at once as stay in a CPU's cache, or keep a GPU busy.
_ENTRIES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 26}
_ENTRIES_IN_CACHE = {"cpu": 1 << 19, "cuda": 1 << 26}

FactorGrads = tuple[torch.Tensor, torch.Tensor] | None
Part = Callable[[torch.Tensor, torch.Tensor, bool], tuple[torch.Tensor, FactorGrads]]


class Gradients(NamedTuple):
    """The gradients of a stack of guesses: matrices as (left, right), and vectors as they are."""

    factors: dict[str, tuple[torch.Tensor, torch.Tensor]]
    vectors: Tensors

    def split(self, counts: list[int]) -> list["Gradients"]:
        parts = [Gradients({}, {}) for _ in counts]
        for name, (left, right) in self.factors.items():
            for part, *pair in zip(parts, left.split(counts), right.split(counts), strict=True):
                part.factors[name] = pair[0], pair[1]
        for name, vector in self.vectors.items():
            for part, piece in zip(parts, vector.split(counts), strict=True):
                part.vectors[name] = piece
        return parts


def distance(target: Target | TargetStack, gradients: Gradients) -> torch.Tensor:
    factors, vectors = gradients.factors, None
    if target.vectors:
        vectors = torch.cat(
            [target.as_sent(name, gradients.vectors[name]) for name in target.vectors.names], 1
        )
    if target.norm is not None:
        squares = [
            _Fused.apply(*factors[name], _part(target, name, norm_only=True)) for name in target.matrices
        ]
        squares += [] if vectors is None else [vectors.square().sum(1)]
        scale = target.norm * (torch.stack(squares).sum(0) + 1e-24).rsqrt()
        factors = {name: (left * scale[:, None, None], right) for name, (left, right) in factors.items()}
        vectors = None if vectors is None else vectors * scale[:, None]
    parts = [_Fused.apply(*factors[name], _part(target, name)) for name in target.matrices]
    if target.vectors and vectors is not None:
        parts.append(target.vectors.distance(vectors))
    return torch.stack(parts).sum(0)


def builds_gradient(target: Target | TargetStack, name: str, tokens: int) -> bool:
    if name not in target.tensors:
        return False
    rows, columns = target.tensors[name].shape[-2:]
    return target.by_entry(name) or tokens * (rows + columns) > rows * columns


class _Fused(torch.autograd.Function):
    """Finds a part's gradient along with its value, so that nothing of a matrix's size waits for backward."""

    @staticmethod
    def forward(ctx: Any, left: torch.Tensor, right: torch.Tensor, part: Part) -> torch.Tensor:
        value, ctx.grads = part(left, right, any(ctx.needs_input_grad))
        return value

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        (left, right), ctx.grads = ctx.grads, None
        return left.mul_(upstream[:, None, None]), right.mul_(upstream[:, None, None]), None


def _part(target: Target | TargetStack, name: str, norm_only: bool = False) -> Part:
    def part(left: torch.Tensor, right: torch.Tensor, with_grad: bool) -> tuple[torch.Tensor, FactorGrads]:
        left, right = left.detach(), right.detach()
        if not builds_gradient(target, name, left.shape[1]):
            return _from_factors(target, name, left, right, with_grad, norm_only)
        if isinstance(target, TargetStack):
            return _from_gradient(target, name, left, right, with_grad, norm_only)
        at_once = max(1, _ENTRIES_AT_ONCE[left.device.type] // target.tensors[name].numel())
        is_plain_l1 = bool(target.weights[name].absolute) and not (target.imitate or norm_only)
        pieces = [
            _l1_by_rows(target, name, pair[0][0], pair[1][0], with_grad)
            if is_plain_l1 and len(pair[0]) == 1
            else _from_gradient(target, name, *pair, with_grad, norm_only)
            for pair in zip(left.split(at_once), right.split(at_once), strict=True)
        ]
        if len(pieces) == 1:
            return pieces[0]
        grads = [grad for _, grad in pieces if grad]
        joined = (
            (torch.cat([pair[0] for pair in grads]), torch.cat([pair[1] for pair in grads]))
            if grads
            else None
        )
        return torch.cat([value for value, _ in pieces]), joined

    return part


def _from_factors(
    target: Target | TargetStack,
    name: str,
    left: torch.Tensor,
    right: torch.Tensor,
    with_grad: bool,
    norm_only: bool,
) -> tuple[torch.Tensor, FactorGrads]:
    left_gram, right_gram = product(left, left.mT), product(right, right.mT)
    square = (left_gram * right_gram).sum((1, 2))
    if norm_only:
        return square, (product(2 * right_gram, left), product(2 * left_gram, right)) if with_grad else None
    weights, captured = target.weights[name], target.matrices[name]
    left_through = captured.times(left, transposed=False)
    dot = (left_through * right).sum((1, 2))
    value = from_products(weights, target.energy[name], dot, square)
    if not with_grad:
        return value, None
    a, b = (each[:, None, None] for each in grad_of_products(weights, dot, square))
    return value, (
        captured.times(right, transposed=True).mul_(a).baddbmm_(right_gram.mul_(b), left),
        left_through.mul_(a).baddbmm_(left_gram.mul_(b), right),
    )


def _from_gradient(
    target: Target | TargetStack,
    name: str,
    left: torch.Tensor,
    right: torch.Tensor,
    with_grad: bool,
    norm_only: bool,
) -> tuple[torch.Tensor, FactorGrads]:
    built = product(left.mT, right)
    imitated = None
    if target.imitate:
        with torch.set_grad_enabled(with_grad):
            imitated = target.imitate(name, built.requires_grad_(with_grad))
    sent = built if imitated is None else imitated.detach().clone()
    known = target.known.get(name)
    if known is not None:
        sent.mul_(known)
    if norm_only:
        value, grad = _sum_of_squares(sent), sent.mul_(2)
    else:
        value, grad = _compare(target, name, sent, with_grad)
    if not with_grad:
        return value, None
    # Where nothing is known both sides are zero, so the gradient is zero there without a second masking.
    if imitated is not None:
        (grad,) = torch.autograd.grad(imitated, built, grad)
    return value, (product(right, grad.mT), product(left, grad))


def _l1_by_rows(
    target: Target, name: str, left: torch.Tensor, right: torch.Tensor, with_grad: bool
) -> tuple[torch.Tensor, FactorGrads]:
    """As `_from_gradient` for one guess, on so few rows at a time that they stay in the cache throughout."""
    weights, captured, known = target.weights[name], target.tensors[name], target.known.get(name)
    count = min(len(captured), max(1, _ENTRIES_IN_CACHE[left.device.type] // captured.shape[1]))
    buffers, by_row, columns = (
        captured.new_empty(2, count, captured.shape[1]),
        left.T.contiguous(),
        right.T.contiguous(),
    )
    left_grad, right_grad, sums = torch.empty_like(by_row), torch.zeros_like(right), []
    for start in range(0, len(captured), count):
        rows = slice(start, start + count)
        residual, grad = buffers[:, : len(captured[rows])]
        torch.addmm(captured[rows], by_row[rows], right, beta=-1, out=residual)
        if known is not None:
            residual.mul_(known[rows])
        flat = residual.view(-1)
        sums += [flat.dot(flat), flat.dot(torch.sign(residual, out=grad).view(-1))]
        if with_grad:
            grad.add_(residual, alpha=2 * weights.squared / weights.absolute)
            torch.mm(grad, columns, out=left_grad[rows])
            right_grad.addmm_(by_row[rows].T, grad)
    square, absolute = torch.stack(sums).view(-1, 2).sum(0)
    value = (weights.squared * square + weights.absolute * absolute)[None]
    grads = left_grad.T[None] * weights.absolute, right_grad[None] * weights.absolute
    return value, grads if with_grad else None


def _compare(
    target: Target | TargetStack, name: str, sent: torch.Tensor, with_grad: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The part's value. `sent` is overwritten with its gradient, if that is wanted."""
    weights, captured = target.weights[name], target.tensors[name]
    if not weights.squared:
        dot, square = torch.linalg.vecdot(sent, captured).sum(1), _sum_of_squares(sent)
        if with_grad:
            a, b = (each[:, None, None] for each in grad_of_products(weights, dot, square))
            sent.mul_(b).addcmul_(captured, a)
        return from_products(weights, target.energy[name], dot, square), sent
    residual = sent.sub_(captured)
    value = weights.squared * _sum_of_squares(residual)
    if not weights.absolute:
        return value, residual.mul_(2 * weights.squared) if with_grad else residual
    grad = residual.sign()
    value += weights.absolute * _dot(grad, residual)
    return value, grad.mul_(weights.absolute).add_(residual, alpha=2 * weights.squared) if with_grad else grad


def _dot(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if len(first) == 1:
        # Several times faster than a norm, and it builds no product.
        return first.flatten().dot(second.flatten())[None]
    return torch.linalg.vecdot(first, second).sum(1)


def _sum_of_squares(matrices: torch.Tensor) -> torch.Tensor:
    return _dot(matrices, matrices) if len(matrices) == 1 else matrices.norm(dim=-1).square().sum(1)
