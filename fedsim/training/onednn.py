"""Linear layers on oneDNN. torch gives them to MKL, which leaves the AVX-512 of AMD's processors unused."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeGuard

import torch
from torch import nn

# Below this many weights, converting the input costs more than it saves.
_SMALLEST_LAYER = 1 << 17


@functools.cache
def _is_faster_here() -> bool:
    processor = Path("/proc/cpuinfo")
    has_both = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_both and processor.exists() and "AuthenticAMD" in processor.read_text()


@contextmanager
def fast_linear_layers(model: nn.Module) -> Iterator[None]:
    """Results change by rounding only. What is computed in the block has no second derivatives."""
    layers = list(filter(_suits, model.modules())) if _is_faster_here() else []
    for layer in layers:
        vars(layer)["forward"] = functools.partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _suits(layer: nn.Module) -> TypeGuard[nn.Linear]:
    if type(layer) is not nn.Linear or "forward" in vars(layer):
        return False
    return (
        layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.numel() >= _SMALLEST_LAYER
    )


def _forward(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1]).to_mkldnn()
    outputs = nn.functional.linear(rows, layer.weight, layer.bias).to_dense()
    return outputs.view(*inputs.shape[:-1], len(layer.weight))
