"""Tensors' names, without what peft, torch and older checkpoints make of them."""

import re

# The values of a learnt prompt or prefix.
PROMPT = "prompt_encoder.default.embedding.weight"
WRAPPERS = r"^(?:module\.|_orig_mod\.|base_model\.model\.|base_model\.)+"
_RENAMINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (WRAPPERS, ""),
        # Under bias="all", peft saves the head's biases a second time, without the adapter's name.
        (r"\.modules_to_save\.(?=(?:dense\.|out_proj\.)?bias$)", "."),
        (r"\.modules_to_save\.[^.]+\.", "."),
        # peft puts the adapter's name into a model's keys, and leaves it out of a file's.
        (r"(\.lora_[AB])(?:\.[^.]+)?(\.weight|\.bias)$", r"\1.default\2"),
        (r"(\.lora_embedding_[AB]|\.ia3_l|\.trainable_tokens_delta)(?:\.[^.]+)?$", r"\1.default"),
        (r"^prompt_embeddings$|^prompt_encoder\.[^.]+\.embedding\.weight$", PROMPT),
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
    return ".lora_" in name or ".ia3_l" in name or name == PROMPT


def is_bias_or_norm(name: str) -> bool:
    return "bias" in name or "norm" in name.lower()


def is_spare_copy(name: str) -> bool:
    """peft keeps an untrained copy of each module that it trains whole, and a prompt's wrapper one of the
    word table.
    """
    return ".original_module." in name or name == "word_embeddings.weight"


def is_constant_buffer(name: str) -> bool:
    """Older checkpoints store these index tensors, which transformers now makes anew."""
    return name.endswith((".position_ids", ".token_type_ids"))
