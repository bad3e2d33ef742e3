"""One step's gradient: each person's is clipped, and noise is added to their sum."""

import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import nn

from fedsim import Batch, Model, add_secure_noise, family_of, trained_tensors

_TOKENS_AT_ONCE, _TOKENS_AT_ONCE_ON_A_GPU = 1024, 4096
# Opacus's guard against a norm of zero.
_TINY = 1e-6


def private_gradient(
    model: Model,
    batch: Batch,
    max_norm: float,
    noise: float,
    expected_size: int,
    generator: torch.Generator,
    physical_size: int | None = None,
) -> None:
    """Set `.grad` to the noisy sum over `expected_size`. An empty batch gives pure noise.

    A person's gradient is the sum of their records'. At most `physical_size` records pass the model at once.
    """
    tensors = list(trained_tensors(model).values())
    for tensor in tensors:
        tensor.grad = torch.zeros_like(tensor)
    people = batch.rows_by_person()
    # Ghost clipping gives a norm for each row, which serves only people of one record.
    if _suits_ghost_clipping(model) and (alone := [rows[0] for rows in people if len(rows) == 1]):
        for part in _add_by_ghost_clipping(model, tensors, _parts(batch, alone, physical_size), max_norm):
            for row in range(len(part)):
                _add_person(model, tensors, [part[[row]]], max_norm)
        people = [rows for rows in people if len(rows) > 1]
    for rows in people:
        _add_person(model, tensors, _parts(batch, rows, physical_size), max_norm)
    for tensor in tensors:
        assert tensor.grad is not None
        tensor.grad = add_secure_noise(tensor.grad, noise * max_norm, generator).div_(expected_size)


def _parts(batch: Batch, rows: list[int], physical_size: int | None) -> Iterator[Batch]:
    """Physical batches of these rows, longest first, so that little of each is padding."""
    tokens = _TOKENS_AT_ONCE_ON_A_GPU if batch.ids.is_cuda else _TOKENS_AT_ONCE
    lengths = dict(zip(rows, batch.mask[rows].sum(1).tolist(), strict=True))
    waiting = sorted(rows, key=lengths.__getitem__, reverse=True)
    while waiting:
        size = physical_size or max(1, tokens // lengths[waiting[0]])
        yield batch[waiting[:size]]
        del waiting[:size]


def _suits_ghost_clipping(model: Model) -> bool:
    """Each trained tensor must serve one plain layer, which runs once and has a row for each record."""
    if hasattr(model, "config"):
        family = family_of(model.config)
        if family.shares_layers or not family.has_batch_axis:
            return False
    uses = sum(tensor.requires_grad for _, tensor in model.named_parameters(remove_duplicate=False))
    has_tied = uses > len(trained_tensors(model))
    return not has_tied and all(
        # Opacus fails on a norm without a bias.
        type(layer) in (nn.Linear, nn.Embedding) or (type(layer) is nn.LayerNorm and layer.bias is not None)
        for layer in model.modules()
        if any(tensor.requires_grad for tensor in layer.parameters(recurse=False))
    )


def _add_by_ghost_clipping(
    model: Model, tensors: Sequence[torch.Tensor], parts: Iterable[Batch], max_norm: float
) -> list[Batch]:
    """One backward pass gives the records' norms, and a second one their clipped sum (Li et al., 2022).

    Returns the parts that it left out, since a record's gradient in them is not finite.
    """
    left_out = []
    hooked = GradSampleModuleFastGradientClipping(model, loss_reduction="sum", max_grad_norm=max_norm)
    try:
        for part in parts:
            with warnings.catch_warnings():
                # torch remarks that token ids have no gradient.
                warnings.filterwarnings("ignore", "Full backward hook is firing")
                hooked.enable_hooks()
                losses = part.record_losses(model)
                torch.autograd.grad(losses.sum(), tensors, retain_graph=True)
                hooked.disable_hooks()
                if hooked.get_norm_sample().isfinite().all():
                    (losses * hooked.get_clipping_coef()).sum().backward()
                else:
                    left_out.append(part)
    finally:
        hooked.to_standard_module()
        for tensor in tensors:
            vars(tensor).pop("_norm_sample", None)
    return left_out


def _add_person(
    model: Model, tensors: Sequence[torch.Tensor], parts: Iterable[Batch], max_norm: float
) -> None:
    summed: Sequence[torch.Tensor] = ()
    for part in parts:
        gradients = torch.autograd.grad(part.record_losses(model).sum(), tensors, materialize_grads=True)
        summed = [old + new for old, new in zip(summed, gradients, strict=True)] if summed else gradients
        del gradients
    # By rows first, since float32 loses precision in one sum over a whole table.
    norm = torch.cat([each.norm(dim=-1).flatten() for each in summed]).double().norm()
    # A server could send weights that overflow on one person alone, and learn of them from the failure.
    if not norm.isfinite():
        return
    factor = float((max_norm / (norm + _TINY)).clamp(max=1))
    for tensor, gradient in zip(tensors, summed, strict=True):
        assert tensor.grad is not None
        tensor.grad.add_(gradient, alpha=factor)
