"""Where peft keeps the parts of a LoRA adapter."""

from typing import cast

import torch


def lora_a(layer: str) -> str:
    """The name of the matrix A of the adapter on the layer at this path."""
    return f"{layer}.lora_A.default.weight"


def lora_b(layer: str) -> str:
    return f"{layer}.lora_B.default.weight"


def lora_embedding_a(table: str) -> str:
    """The name of the matrix A of the adapter on an embedding table. It has a column for each row of that."""
    return f"{table.removesuffix('.weight')}.lora_embedding_A.default"


@torch.no_grad()
def embedding_table(layer: torch.nn.Module) -> torch.Tensor:
    """The vectors that an embedding layer gives, with its adapter if it has one."""
    if isinstance(layer, torch.nn.Embedding):
        return layer.weight
    table = cast(torch.Tensor, layer.weight)
    return layer(torch.arange(len(table), device=table.device)[None])[0]


def adapter_has_trained(layer: torch.nn.Module) -> bool:
    """Whether the layer has an adapter whose matrix B is no longer zero."""
    return any(each.weight.any() for each in getattr(layer, "lora_B", {}).values())
