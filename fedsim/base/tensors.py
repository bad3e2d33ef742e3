"""Named tensors, the form that weights and updates take everywhere."""

import math

import torch

from fedsim.base.errors import InputError

Tensors = dict[str, torch.Tensor]
"""Tensors by name."""


def total_norm(tensors: Tensors) -> float:
    """The L2 norm, in float64.

    Args:
        tensors: Taken as one vector.
    """
    # In float32, squares vanish below 1e-23 and overflow above 1e19. Pieces keep the float64 copies small.
    pieces = (piece for tensor in tensors.values() for piece in tensor.detach().flatten().split(1 << 18))
    return math.hypot(*(float(torch.linalg.vector_norm(piece.double())) for piece in pieces))


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device is 'cuda', but torch finds no CUDA device here. Use 'auto' or 'cpu'.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    # TF32 keeps three digits of a product. Span tests and certificates need seven, of the clients' too.
    torch.set_float32_matmul_precision("highest")
    return torch.device("cuda")
