"""Models with an adapter that was made elsewhere. peft loads it, so that the model is the user's own."""

import itertools
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsim.base.errors import InputError
from fedsim.base.tensors import Tensors
from fedsim.models import Model
from fedsim.models.families import family_of
from fedsim.models.names import plain_name, without_adapter
from fedsim.models.prompts import add_prompt
from fedsim.models.weight_files import ADAPTER_FILES, read_weights

_CONFIG = "adapter_config.json"
# These keys say where an adapter came from, and may differ between copies of it.
_PROVENANCE = {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"}
# These say how a prompt's values came about. A saved adapter holds the values themselves.
_PROVENANCE |= {"prompt_tuning_init", "prompt_tuning_init_text", "tokenizer_name_or_path", "tokenizer_kwargs"}
_PROVENANCE |= {"prefix_projection", "encoder_hidden_size"}
_KINDS = ("LORA", "IA3", "PREFIX_TUNING", "PROMPT_TUNING")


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
    if not any(Path(folder, name).is_file() for name in ADAPTER_FILES):
        raise InputError(f"{folder} has no {' or '.join(ADAPTER_FILES)}.")
    return config


def adapter_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a peft config that are not at its defaults, as JSON values."""
    import peft

    given = json.loads(json.dumps(config, default=sorted))
    if (kind := given.get("peft_type", "LORA")) not in _KINDS:
        raise InputError(f"The adapter's peft_type is {kind}, and fedsim knows {', '.join(_KINDS)}.")
    defaults = _peft_config({"peft_type": kind}).to_dict() | {"peft_type": "LORA"}
    if given.get("megatron_config"):
        raise InputError("The adapter has a megatron_config, for which peft would import code that it names.")
    if unknown := [key for key, value in given.items() if value and key not in defaults]:
        raise InputError(f"The adapter has the option {unknown[0]}, which peft {peft.__version__} lacks.")
    return {
        key: sorted(value) if key.endswith("_modules") and type(value) is list else value
        for key, value in given.items()
        if value is not None and key not in _PROVENANCE and value != defaults.get(key, value)
    }


def _peft_config(options: Mapping[str, Any]) -> Any:
    import peft

    return peft.get_peft_config({"peft_type": "LORA", **options})


def adapter_tensors(folder: str) -> Tensors:
    return {plain_name(name): tensor for name, tensor in read_weights(Path(folder)).items()}


def inject_adapter(model: Model, options: Mapping[str, Any]) -> None:
    """The adapter's layers alone, for tensors that are loaded afterwards."""
    import peft

    with warnings.catch_warnings(action="ignore"):
        # Some initialisations, such as PiSSA's, read and change the model's weights.
        config = _peft_config(
            {key: value for key, value in adapter_options(options).items() if key != "init_lora_weights"}
        )
        if config.is_prompt_learning:
            add_prompt(model, config)
        else:
            peft.inject_adapter_in_model(config, model)
    _drop_spare_copies(model)


def load_adapter(model: Model, folder: str) -> None:
    """What peft would train trains, and so does the head."""
    opened = open_with_peft(model, folder)
    _drop_spare_copies(model)
    if opened is not model:
        add_prompt(model, opened.active_peft_config)
        model.get_submodule("prompt_encoder").load_state_dict(opened.prompt_encoder.state_dict())
    for tensor in family_of(model.config).head_tensors(model):
        tensor.requires_grad_(True)


def merge_adapters(model: Model) -> None:
    """Add each adapter to the layer that it wraps, which takes its place and its name again."""
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "base_layer"):
            layer.merge()
            model.set_submodule(name, layer.base_layer)


def open_with_peft(model: Model, folder: str) -> Any:
    """Returns what gives peft's logits: the model itself, or the wrapper that holds a prompt."""
    opened = as_peft_model(model, folder)
    return opened if opened.active_peft_config.is_prompt_learning else model


def as_peft_model(model: Model, folder: str) -> Any:
    import peft

    options, held = adapter_options(read_adapter_config(folder)), adapter_tensors(folder)
    family = family_of(model.config)
    if (rows := _vocabulary_size(model, options, held)) != model.config.vocab_size:
        model.resize_token_embeddings(rows, mean_resizing=False)
    try:
        with warnings.catch_warnings(action="ignore"):
            config = _peft_config(options)
            if not family.output_layer(held) and config.task_type != "CAUSAL_LM":
                # The file has no head, and with a task type peft would look for one.
                config.task_type = None
                config.modules_to_save = [
                    module for module in config.modules_to_save or () if any(module in name for name in held)
                ]
            # The adapter may have been made on the bare encoder.
            trains = not config.is_prompt_learning
            target = model.base_model if trains and not any(map(family.is_in_encoder, held)) else model
            how = {"is_trainable": trains, "torch_device": "cpu", "strict_adapter_check": "ignore"}
            opened = peft.PeftModel.from_pretrained(target, folder, config=config, **how)
            # Load again, since only `load_adapter` reports missing and unused tensors.
            report = opened.load_adapter(folder, "default", **how)
    except Exception as error:
        raise refusal(folder, f"peft cannot load it onto its base model: {error}") from error
    # peft loads a prompt apart from the rest, and fails without it.
    if missing := [key for key in report.missing_keys if "prompt_encoder." not in key]:
        raise refusal(folder, f"it lacks {missing[0]}")
    unused = (key for key in report.unexpected_keys if key != "prompt_embeddings")
    if spare := [key for key in unused if ".modules_to_save." not in key]:
        raise refusal(folder, f"its base model has no place for {spare[0]}")
    return opened


def _vocabulary_size(model: Model, options: Mapping[str, Any], held: Tensors) -> int:
    """peft saves a resized table of words. That can be left out where each new token is a trainable one."""
    table, size = family_of(model.config).word_table, model.config.vocab_size
    if saved := [tensor for name, tensor in held.items() if without_adapter(name) == table]:
        return len(saved[0])
    given = options.get("trainable_token_indices") or ()
    trained = {index for part in given.values() for index in part} if isinstance(given, dict) else set(given)
    return next(rows for rows in itertools.count(size) if rows not in trained)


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
