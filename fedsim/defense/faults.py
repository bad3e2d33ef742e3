"""What can be wrong with the output of a defense. No sentence here quotes that output."""

from collections.abc import Mapping

import torch

from fedsim.data.records import PAIR_SEPARATOR, Record

Shapes = Mapping[str, tuple[int, ...]]


def shapes_of(tensors: Mapping[str, torch.Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def update_fault(shapes: Shapes, update: object) -> str | None:
    """Why `update` cannot be sent in place of one with these shapes."""
    if not isinstance(update, Mapping):
        return f"it returned {type(update).__name__}, not a dict of tensors."
    if dropped := sorted(set(shapes) - set(update)):
        return f"it dropped the tensor {dropped[0]}."
    if len(update) > len(shapes):
        return "it added a tensor."
    for name, shape in shapes.items():
        tensor = update[name]
        if not isinstance(tensor, torch.Tensor):
            return f"it returned {type(tensor).__name__} for {name}, not a tensor."
        if tensor.shape != shape:
            return f"it changed the shape of {name} from {shape} to {tuple(tensor.shape)}."
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            return f"it returned NaN or infinity in {name}."
    return None


def record_fault(record: object) -> str | None:
    if not isinstance(record, Record):
        return f"rewrite returned {type(record).__name__}, not a Record."
    if not isinstance(record.text, str):
        return f"rewrite returned a record whose text is {type(record.text).__name__}."
    if PAIR_SEPARATOR in record.text:
        return "rewrite put in U+001F, which would make a pair of one text."
    if not all(0 <= start < end <= len(record.text) for start, end, _ in record.entities):
        return "rewrite left an entity outside the text. Move them, as `Record.replacing` does."
    return None


def state_fault(state: object) -> str | None:
    if isinstance(state, Mapping) and all(
        isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in state.items()
    ):
        return None
    return "state_dict must return a dict of tensors by name."
