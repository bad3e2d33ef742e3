"""Tensors' names, without what peft, torch and older checkpoints make of them."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable
from itertools import islice

from fedsim.base.errors import InputError

# The values of a learnt prompt or prefix.
PROMPT = "prompt_encoder.default.embedding.weight"
# torch's wrappers keep what they wrap in a private attribute, at any depth. No encoder has one.
PRIVATE_PART = r"(?<![^.])_[^.]+\."
_RENAMINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (PRIVATE_PART, ""),
        (r"^base_model\.(?:model\.)?", ""),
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


def wrapper_prefix(keys: Iterable[str], is_known: Callable[[str], bool], source: str) -> str:
    """What a wrapper of any kind has put before the model's names: the prefix that most of them have."""
    counts = Counter[str]()
    for key in keys:
        starts = (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        counts.update(islice((key[:start] for start in starts if is_known(key[start:])), 1))
    (prefix, most), (other, next_most) = [*counts.most_common(2), ("", 0), ("", 0)][:2]
    if most == next_most > 0:
        raise InputError(
            f"{source} holds two models, under '{prefix}' and '{other}'. Keep the one that trains."
        )
    return prefix


def unwrapped(keys: Collection[str], known: Container[str], source: str) -> list[str]:
    """The plain name of each key, without the prefix that wrappers gave the `known` names."""
    prefix = wrapper_prefix(keys, lambda name: plain_name(name) in known, source)
    inside = {plain_name(key.removeprefix(prefix)) for key in keys if key.startswith(prefix)}
    if twice := [key for key in keys if not key.startswith(prefix) and plain_name(key) in inside]:
        raise InputError(f"{source} holds both {twice[0]} and {prefix}{twice[0]}. Keep the one that trains.")
    return [plain_name(key.removeprefix(prefix)) for key in keys]


def without_adapter(name: str) -> str:
    """The name that an adapted layer's own tensor had before peft wrapped the layer."""
    return name.replace(".base_layer.", ".").replace(".token_adapter.", ".")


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
