"""Encoders and decoders: their families, their tensors' names, and loading them with a head."""

from torch import nn

from fedsim.base.tensors import Tensors
from fedsim.models.interfaces import Model, ModelConfig, Tokenizer

__all__ = ["Model", "ModelConfig", "Tokenizer", "tied_copies", "trained_tensors"]


def trained_tensors(model: nn.Module) -> Tensors:
    """The parameters with `requires_grad`, by name.

    Args:
        model: Any module.
    """
    return {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


def tied_copies(model: nn.Module) -> dict[str, str]:
    """Each further name of a tensor, such as a masked-LM decoder's, with the name that it goes by."""
    first = {id(tensor): name for name, tensor in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[id(tensor)] for name, tensor in every if name != first[id(tensor)]}
