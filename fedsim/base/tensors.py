"""Named tensors, the form that weights and updates take everywhere."""

import math

import torch

from fedsim.base.errors import InputError

Tensors = dict[str, torch.Tensor]


def total_norm(tensors: Tensors) -> float:
    # Summing by rows first keeps float32 accurate over the tens of millions of entries of a tensor.
    rows = (torch.linalg.vector_norm(tensor, dim=-1).double() for tensor in tensors.values())
    return math.sqrt(sum(float(norms.square().sum()) for norms in rows))


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device is 'cuda', but torch finds no CUDA device here. Use 'auto' or 'cpu'.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")
