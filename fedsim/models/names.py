"""Tensors' names, without what peft, torch and older checkpoints make of them."""

import re

WRAPPERS = r"^(?:module\.|_orig_mod\.|base_model\.model\.)+"
_RENAMINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (WRAPPERS, ""),
        # Under bias="all", peft saves the head's biases a second time, without the adapter's name.
        (r"\.modules_to_save\.(?=(?:dense\.|out_proj\.)?bias$)", "."),
        (r"\.modules_to_save\.[^.]+\.", "."),
        # peft puts the adapter's name into a model's keys, and leaves it out of a file's.
        (r"(\.lora_[AB])(?:\.[^.]+)?(\.weight|\.bias)$", r"\1.default\2"),
        (r"(\.lora_embedding_[AB]|\.trainable_tokens_delta)(?:\.[^.]+)?$", r"\1.default"),
        (r"(\.lora_magnitude_vector)(?:\.[^.]+){0,2}$", r"\1.default.weight"),
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
    )
]


def plain_name(name: str) -> str:
    """The name that the tensor has in fedsim's own models."""
    for pattern, replacement in _RENAMINGS:
        name = pattern.sub(replacement, name)
    return name


def without_adapter(name: str) -> str:
    """The name that an adapted layer's own tensor had before peft wrapped the layer."""
    return name.replace(".base_layer.", ".")


def is_adapter_tensor(name: str) -> bool:
    return ".lora_" in name


def is_spare_copy(name: str) -> bool:
    """peft keeps an untrained copy of each module that it trains whole."""
    return ".original_module." in name


def is_constant_buffer(name: str) -> bool:
    """Older checkpoints store these index tensors, which transformers now makes anew."""
    return name.endswith((".position_ids", ".token_type_ids"))
