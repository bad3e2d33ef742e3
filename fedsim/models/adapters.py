"""Models with a LoRA adapter that was made elsewhere, by peft."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsim.base.errors import InputError
from fedsim.base.files import read_tensors
from fedsim.base.tensors import Tensors
from fedsim.models import Model
from fedsim.models.names import plain_name

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The keys of peft's LoraConfig that shape the model. Some of the others name code to import.
_SHAPING = (
    *(
        "r",
        "lora_alpha",
        "lora_dropout",
        "bias",
        "lora_bias",
        "use_rslora",
        "use_dora",
        "rank_pattern",
        "alpha_pattern",
    ),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
)


def is_adapter(model: str) -> bool:
    return Path(model, _CONFIG).is_file()


def read_adapter_config(folder: str) -> dict[str, Any]:
    path = Path(folder, _CONFIG)
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("base_model_name_or_path"), str):
        raise InputError(f"{path} does not name its base model in base_model_name_or_path.")
    if not Path(folder, _WEIGHTS).is_file():
        raise InputError(f"{folder} has no {_WEIGHTS}. Save the adapter with safe_serialization=True.")
    return config


def shaping_part(config: Mapping[str, Any]) -> dict[str, Any]:
    if config.get("peft_type", "LORA") != "LORA":
        raise InputError(f"The adapter is of the kind {config['peft_type']}, and fedsim knows only LORA.")
    kept = {key: config[key] for key in _SHAPING if config.get(key) is not None}
    return {key: sorted(value) if isinstance(value, set) else value for key, value in kept.items()}


def inject_adapter(model: Model, config: Mapping[str, Any]) -> None:
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(**shaping_part(config)), model)


def adapter_tensors(folder: str) -> Tensors:
    return {plain_name(name): tensor for name, tensor in read_tensors(Path(folder, _WEIGHTS)).items()}


def load_adapter(model: Model, folder: str) -> None:
    """What the adapter holds trains, and so does the head."""
    tensors, own = adapter_tensors(folder), dict(model.named_parameters())
    for name, tensor in tensors.items():
        if name not in own or own[name].shape != tensor.shape:
            raise InputError(
                f"The adapter in {folder} does not fit its base model and task, starting with {name}."
            )
    if missing := [name for name in own if ".lora_" in name and name not in tensors]:
        raise InputError(f"The adapter in {folder} lacks {missing[0]}, which its config calls for.")
    model.load_state_dict(tensors, strict=False)
    for name, tensor in own.items():
        if name in tensors or not name.startswith(f"{model.base_model_prefix}."):
            tensor.requires_grad_(True)
