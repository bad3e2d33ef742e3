"""Each record's gradient in factors: for a linear layer, its output gradients and its inputs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from fedsim import Batch, Candidate, Model

# With padding. It bounds the memory of a pass, however many records there are.
_TOKENS_AT_ONCE = 512
TINY = 1e-30


class Factors(NamedTuple):
    """With the axes (record, token, feature). Gradients are zero on padding."""

    # For an embedding table, the ids.
    inputs: torch.Tensor
    # The loss's gradient by the layer's output.
    output_gradients: torch.Tensor


def batches(records: Sequence[Candidate], model: Model) -> Iterator[tuple[list[int], Batch]]:
    """Records of like length, with their places in `records`."""
    order = sorted(range(len(records)), key=lambda index: (-len(records[index].ids), records[index].ids))
    while order:
        count = max(1, _TOKENS_AT_ONCE // len(records[order[0]].ids))
        places, order = order[:count], order[count:]
        yield places, Batch.of([records[index] for index in places], model)


def factors(model: Model, batch: Batch, layers: Mapping[str, torch.nn.Module]) -> dict[str, Factors]:
    """Each record's are scaled alike in all layers, to a largest entry of 1, so that none underflows.

    A layer that runs at several depths has their tokens one after the other.
    """
    calls = []

    def keep(name: str, _: object, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        # DeBERTa also puts its table of relative positions through some layers.
        if output.shape[:-1] not in (batch.ids.shape, batch.ids.shape[:1]):
            return output
        calls.append((name, inputs[0].detach(), output.requires_grad_()))
        # Some families add to their embeddings in place.
        return output if inputs[0].is_floating_point() else output.clone()

    hooks = [layer.register_forward_hook(partial(keep, name)) for name, layer in layers.items()]
    try:
        loss = batch.record_losses(model).sum()
    finally:
        for hook in hooks:
            hook.remove()
    output_gradients = torch.autograd.grad(loss, [output for _, _, output in calls], materialize_grads=True)
    largest = (
        torch.stack([output_gradient.flatten(1).abs().amax(1) for output_gradient in output_gradients])
        .amax(0)
        .clamp_min(TINY)
    )
    parts = defaultdict(list)
    for (name, inputs, _), output_gradient in zip(calls, output_gradients, strict=True):
        sides = (
            (inputs, output_gradient)
            if output_gradient.dim() == 3
            else (inputs[:, None], output_gradient[:, None])
        )
        parts[name].append(Factors(sides[0], sides[1] / largest[:, None, None]))
    return {
        name: depths[0]
        if len(depths) == 1
        else Factors(*(torch.cat(side, 1) for side in zip(*depths, strict=True)))
        for name, depths in parts.items()
    }


def squared_norms(inputs: torch.Tensor, output_gradients: torch.Tensor) -> torch.Tensor:
    """The squared norm of each record's gradient, without building the gradient."""
    return ((inputs @ inputs.mT) * (output_gradients @ output_gradients.mT)).sum((1, 2)).clamp_min(0)
