"""One step's gradient: each record's is clipped, and noise is added to their sum."""

import warnings
from collections.abc import Iterator, Sequence

import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import nn

from fedsim import Batch, Model, family_of, secure_normal, trained_tensors

_TOKENS_AT_ONCE, _TOKENS_AT_ONCE_ON_A_GPU = 1024, 4096
# Opacus's guard against a norm of zero.
_TINY = 1e-6


def private_gradient(
    model: Model, batch: Batch, max_norm: float, noise: float, expected_size: int, generator: torch.Generator
) -> None:
    """Set `.grad` to the noisy sum over `expected_size`. An empty batch gives pure noise."""
    tensors = list(trained_tensors(model).values())
    for tensor in tensors:
        tensor.grad = torch.zeros_like(tensor)
    if len(batch):
        add = _add_by_ghost_clipping if _suits_ghost_clipping(model) else _add_record_by_record
        add(model, tensors, batch, max_norm)
    for tensor in tensors:
        assert tensor.grad is not None
        tensor.grad.add_(secure_normal(tensor, generator), alpha=noise * max_norm).div_(expected_size)


def _suits_ghost_clipping(model: Model) -> bool:
    """Each trained tensor must serve one plain layer, which runs once and has a row for each record."""
    if hasattr(model, "config"):
        family = family_of(model.config)
        if family.shares_layers or not family.has_batch_axis:
            return False
    has_tied = len(list(model.named_parameters(remove_duplicate=False))) > len(list(model.parameters()))
    return not has_tied and all(
        # Opacus fails on a norm without a bias.
        type(layer) in (nn.Linear, nn.Embedding) or (type(layer) is nn.LayerNorm and layer.bias is not None)
        for layer in model.modules()
        if any(tensor.requires_grad for tensor in layer.parameters(recurse=False))
    )


def _add_by_ghost_clipping(
    model: Model, tensors: Sequence[torch.Tensor], batch: Batch, max_norm: float
) -> None:
    """One backward pass gives the records' norms, and a second one their clipped sum (Li et al., 2022)."""
    hooked = GradSampleModuleFastGradientClipping(model, loss_reduction="sum", max_grad_norm=max_norm)
    try:
        for part in _parts(batch):
            with warnings.catch_warnings():
                # torch remarks that token ids have no gradient.
                warnings.filterwarnings("ignore", "Full backward hook is firing")
                hooked.enable_hooks()
                losses = part.record_losses(model)
                torch.autograd.grad(losses.sum(), tensors, retain_graph=True)
                hooked.disable_hooks()
                (losses * hooked.get_clipping_coef()).sum().backward()
    finally:
        hooked.to_standard_module()
        for tensor in tensors:
            vars(tensor).pop("_norm_sample", None)


def _parts(batch: Batch) -> Iterator[Batch]:
    tokens = _TOKENS_AT_ONCE_ON_A_GPU if batch.ids.is_cuda else _TOKENS_AT_ONCE
    records = max(1, tokens // batch.ids.shape[1])
    return (batch[start : start + records] for start in range(0, len(batch), records))


def _add_record_by_record(
    model: Model, tensors: Sequence[torch.Tensor], batch: Batch, max_norm: float
) -> None:
    for row in range(len(batch)):
        loss = batch[row : row + 1].record_losses(model).sum()
        gradients = torch.autograd.grad(loss, tensors, materialize_grads=True)
        # By rows first, since float32 loses precision in one sum over a whole table.
        norm = torch.cat([each.norm(dim=-1).flatten() for each in gradients]).double().norm()
        factor = float((max_norm / (norm + _TINY)).clamp(max=1))
        for tensor, gradient in zip(tensors, gradients, strict=True):
            assert tensor.grad is not None
            tensor.grad.add_(gradient, alpha=factor)
