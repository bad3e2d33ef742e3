"""Each record's gradient in factors: for a linear layer, its output gradients and its inputs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from fedsim import Batch, Candidate, Model, Tensors, family_of

# With padding, at the size of BERT-base. It bounds the memory of a pass, however many records there are.
_TOKENS_AT_ONCE = 512
_BERT_BASE_STATES = 12 * 768
TINY = 1e-30


class Factors(NamedTuple):
    """With the axes (record, token, feature). Gradients are zero on padding."""

    # For an embedding table, the ids.
    inputs: torch.Tensor
    # The loss's gradient by the layer's output.
    output_gradients: torch.Tensor


def relative_size(model: Model) -> float:
    """Its hidden states for a token, over BERT-base's. At least 1."""
    return max(1, model.config.num_hidden_layers * model.config.hidden_size / _BERT_BASE_STATES)


def batches(records: Sequence[Candidate], model: Model) -> Iterator[tuple[list[int], Batch]]:
    """Records of like length, with their places in `records`."""
    order = sorted(range(len(records)), key=lambda index: (-len(records[index].ids), records[index].ids))
    while order:
        count = max(1, int(_TOKENS_AT_ONCE / relative_size(model)) // len(records[order[0]].ids))
        places, order = order[:count], order[count:]
        yield places, Batch.of([records[index] for index in places], model)


def trained_layers(
    model: Model, update: Tensors, kinds: tuple[type[torch.nn.Module], ...]
) -> dict[str, torch.nn.Module]:
    """By their weights' names. An output layer that is as wide as the vocabulary is left out."""
    layers = {f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, kinds)}
    return {
        name: layer
        for name, layer in layers.items()
        if name in update and update[name].any() and layer is not model.get_output_embeddings()
    }


def factors(
    model: Model, batch: Batch, layers: Mapping[str, torch.nn.Module], rescaled: bool = True
) -> dict[str, Factors]:
    """If `rescaled`, each record's get a largest entry of 1 over all layers, so that none underflows.

    A layer that runs at several depths has their tokens one after the other.
    """
    calls = []
    with_prompt = len(batch), batch.ids.shape[1] + family_of(model.config).virtual_tokens(model)

    def keep(name: str, _: object, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        # DeBERTa also puts its table of relative positions through some layers.
        if output.shape[:-1] not in (batch.ids.shape, with_prompt, batch.ids.shape[:1]):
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
    by_token = [
        Factors(inputs, gradient) if gradient.dim() == 3 else Factors(inputs[:, None], gradient[:, None])
        for (_, inputs, _), gradient in zip(calls, output_gradients, strict=True)
    ]
    sizes = [torch.maximum(each.amax(-1), -each.amin(-1)) for _, each in by_token]
    largest = torch.stack([each.amax(1) for each in sizes]).amax(0).clamp_min(TINY)[:, None, None]
    parts = defaultdict(list)
    for (name, _, _), layer, size in zip(calls, by_token, sizes, strict=True):
        # In a classifier's last layer, only the first token has a gradient.
        inputs, gradient = layer if size[:, 1:].any() else (side[:, :1] for side in layer)
        parts[name].append(Factors(inputs, gradient / largest.to(gradient) if rescaled else gradient))
    return {
        name: depths[0]
        if len(depths) == 1
        else Factors(*(torch.cat(side, 1) for side in zip(*depths, strict=True)))
        for name, depths in parts.items()
    }


def squared_norms(inputs: torch.Tensor, output_gradients: torch.Tensor) -> torch.Tensor:
    """The squared norm of each record's gradient, without building the gradient."""
    return ((inputs @ inputs.mT).float() * (output_gradients @ output_gradients.mT)).sum((1, 2)).clamp_min(0)
