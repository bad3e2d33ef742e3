"""Encoders: their families, their tensors' names, and loading them with a head and an adapter."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsim.base.tensors import Tensors

# transformers resolves most of its names at run time, which leaves nothing for a type checker.
Model = Any
"""A transformers model with a head."""
Tokenizer = Any
"""A transformers tokenizer."""


def trained_tensors(model: Model) -> "Tensors":
    """The parameters with `requires_grad`, by name.

    Args:
        model: Any module.
    """
    return {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


def tied_copies(model: Model) -> dict[str, str]:
    """Each further name of a tensor, such as a masked-LM decoder's, with the name that it goes by."""
    first = {id(tensor): name for name, tensor in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[id(tensor)] for name, tensor in every if name != first[id(tensor)]}
