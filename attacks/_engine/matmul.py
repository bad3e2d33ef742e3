"""Matrix products with a factor that never changes."""

import functools
from typing import Any

import torch

# Below this many entries, calling oneDNN costs more than it saves.
_SMALLEST_FOR_ONEDNN = 1 << 18
# In float32 it pays much sooner where each call brings hundreds of rows.
_MANY_ROWS = 32
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


def _suits_onednn(tensor: torch.Tensor, entries: int) -> bool:
    usual = tensor.dtype == torch.float32 or (
        tensor.dtype == torch.bfloat16 and _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    return _HAS_ONEDNN and tensor.is_cpu and usual and entries >= _SMALLEST_FOR_ONEDNN


def _onednn_linear(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, None, "none", [], "")


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right` for stacks of matrices, outside autograd."""
    entries = max(right[0].numel(), left.shape[1] * right.shape[2])
    if len(left) == 1 and _suits_onednn(left, entries):
        return _onednn_linear(left[0], right[0].T)[None]
    return left @ right


def inner_products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.T`, outside autograd."""
    if len(left) and _suits_onednn(left, right.numel()):
        return _onednn_linear(left, right.contiguous())
    return left @ right.T


def fix_linear_layers(model: torch.nn.Module) -> None:
    """For a model whose weights stay as they are, on their device, and need no gradient."""
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and _suits_onednn(layer.weight, layer.weight.numel()):
            vars(layer)["forward"] = functools.partial(FixedMatrix(layer.weight).linear, bias=layer.bias)


class FixedMatrix:
    """A weight or a captured gradient, laid out once for the many products that it takes part in.

    torch's default CPU path repacks the matrix on every call, which for a few tokens is most of the work.
    """

    def __init__(
        self,
        matrix: torch.Tensor,
        dtype: torch.dtype | None = None,
        many_rows: bool = False,
        packs: bool = True,
    ) -> None:
        self.matrix = matrix.detach().to(dtype or matrix.dtype)
        gain = _MANY_ROWS if many_rows and self.matrix.dtype == torch.float32 else 1
        self._onednn = packs and _suits_onednn(self.matrix, gain * matrix.numel())
        self._packed: dict[bool, torch.Tensor] = {}

    def times(self, rows: torch.Tensor, transposed: bool) -> torch.Tensor:
        """`rows @ matrix`, or `rows @ matrix.T`, outside autograd."""
        cast = rows.to(self.matrix.dtype)
        if not self._onednn:
            return (cast @ (self.matrix.T if transposed else self.matrix)).to(rows.dtype)
        if transposed not in self._packed:
            weight = self.matrix if transposed else self.matrix.T.contiguous()
            self._packed[transposed] = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
        return _onednn_linear(cast, self._packed[transposed]).to(rows.dtype)

    def linear(self, rows: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """`F.linear`, differentiable in `rows` any number of times."""
        if not self._onednn and self.matrix.dtype == rows.dtype:
            return torch.nn.functional.linear(rows, self.matrix, bias)
        return _Times.apply(rows, self, True, bias)


class _Times(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, matrix: FixedMatrix, transposed: bool, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.matrix, ctx.transposed = matrix, transposed
        output = matrix.times(rows, transposed)
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _Times.apply(grad, ctx.matrix, not ctx.transposed, None), None, None, None
