"""Models with a LoRA adapter that was made elsewhere. peft loads it, so that the model is the user's own."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsim.base.errors import InputError
from fedsim.base.files import read_tensors
from fedsim.base.tensors import Tensors
from fedsim.models import Model
from fedsim.models.families import family_of
from fedsim.models.names import plain_name

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# These keys say where an adapter came from, and may differ between copies of it.
_PROVENANCE = {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"}


def is_adapter(model: str) -> bool:
    return Path(model, _CONFIG).is_file()


def read_adapter_config(folder: str) -> dict[str, Any]:
    path = Path(folder, _CONFIG)
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(config, dict) or not isinstance(base := config.get("base_model_name_or_path"), str):
        raise InputError(f"{path} does not name its base model in base_model_name_or_path.")
    if config.get("revision") not in (None, "main") and not Path(folder, base).is_dir():
        raise InputError(
            f"{path} asks for the revision {config['revision']} of {base}. Download that, and give its "
            "folder as base_model_name_or_path."
        )
    if not Path(folder, _WEIGHTS).is_file():
        raise InputError(f"{folder} has no {_WEIGHTS}. Save the adapter with safe_serialization=True.")
    return config


def adapter_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a LoraConfig that are not at peft's defaults, as JSON values."""
    import peft

    given, defaults = json.loads(json.dumps(config, default=sorted)), peft.LoraConfig().to_dict()
    if given.get("peft_type", "LORA") != "LORA":
        raise InputError(f"The adapter's peft_type is {given['peft_type']}, and fedsim knows only LORA.")
    if given.get("megatron_config"):
        raise InputError("The adapter has a megatron_config, for which peft would import code that it names.")
    if unknown := [key for key, value in given.items() if value and key not in defaults]:
        raise InputError(f"The adapter has the option {unknown[0]}, which peft {peft.__version__} lacks.")
    return {
        key: sorted(value) if key in ("target_modules", "exclude_modules") and type(value) is list else value
        for key, value in given.items()
        if value is not None and key not in _PROVENANCE and value != defaults.get(key, value)
    }


def adapter_tensors(folder: str) -> Tensors:
    return {plain_name(name): tensor for name, tensor in read_tensors(Path(folder, _WEIGHTS)).items()}


def inject_adapter(model: Model, options: Mapping[str, Any]) -> None:
    """The adapter's layers alone, for tensors that are loaded afterwards."""
    import peft

    with warnings.catch_warnings(action="ignore"):
        # Some initialisations, such as PiSSA's, read and change the model's weights.
        peft.inject_adapter_in_model(
            peft.LoraConfig(**{**adapter_options(options), "init_lora_weights": True}), model
        )
    _drop_spare_copies(model)


def load_adapter(model: Model, folder: str) -> None:
    """What peft would train trains, and so does the head."""
    open_with_peft(model, folder)
    _drop_spare_copies(model)
    for part in model.children():
        if part is not model.base_model:
            part.requires_grad_(True)


def merge_adapters(model: Model) -> None:
    """Add each adapter to the layer that it wraps, which takes its place and its name again."""
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "base_layer"):
            layer.merge()
            model.set_submodule(name, layer.base_layer)


def open_with_peft(model: Model, folder: str) -> None:
    import peft

    options, held = adapter_options(read_adapter_config(folder)), adapter_tensors(folder)
    family = family_of(model.config)
    try:
        with warnings.catch_warnings(action="ignore"):
            config = peft.LoraConfig(**options)
            if not family.output_layer(held):
                # The file has no head, and with a task type peft would look for one.
                config.task_type = None
                config.modules_to_save = [
                    module for module in config.modules_to_save or () if any(module in name for name in held)
                ]
            # The adapter may have been made on the bare encoder.
            target = model if any(map(family.is_in_encoder, held)) else model.base_model
            how = {"is_trainable": True, "torch_device": "cpu", "strict_adapter_check": "ignore"}
            opened = peft.PeftModel.from_pretrained(target, folder, config=config, **how)
            # Load again, since only `load_adapter` reports missing and unused tensors.
            report = opened.load_adapter(folder, "default", **how)
    except Exception as error:
        raise refusal(folder, f"peft cannot load it onto its base model: {error}") from error
    if report.missing_keys:
        raise refusal(folder, f"it lacks {report.missing_keys[0]}")
    if unused := [key for key in report.unexpected_keys if ".modules_to_save." not in key]:
        raise refusal(folder, f"its base model has no place for {unused[0]}")


def refusal(folder: str, reason: str) -> InputError:
    options = adapter_options(read_adapter_config(folder))
    listed = ", ".join(f"{key}={value}" for key, value in options.items())
    return InputError(
        f"The adapter in {folder} cannot be audited, because {' '.join(reason.split())[:400].rstrip('.')}. "
        f"Its options are {listed}."
    )


def _drop_spare_copies(model: Model) -> None:
    """peft trains a copy of a module such as the head. Here the copy takes the module's place and name."""
    from peft.utils import ModulesToSaveWrapper

    for name, layer in list(model.named_modules()):
        if isinstance(layer, ModulesToSaveWrapper) and ".original_module." not in f"{name}.":
            model.set_submodule(name, layer.modules_to_save["default"])
