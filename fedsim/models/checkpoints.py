"""Loading pretrained weights. transformers fills in at random what it cannot load, and says little."""

import re
from typing import Any, NamedTuple

import torch

from fedsim.base.errors import InputError
from fedsim.models import Model
from fedsim.models.hub import from_pretrained
from fedsim.models.names import PRIVATE_PART, wrapper_prefix


class Loaded(NamedTuple):
    model: Model
    # The model's tensors that are random, each with the cause.
    random: dict[str, str]
    # The file's tensors that have no place in the model.
    unused: list[str]


def load_weights(auto_class: Any, name: str, **options: Any) -> Loaded:
    def load(*removed: str) -> tuple[Model, dict[str, Any]]:
        return from_pretrained(
            auto_class.from_pretrained,
            name,
            files=("config.json", "*.safetensors"),
            key_mapping=dict.fromkeys((PRIVATE_PART, *removed), ""),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            dtype=torch.float32,
            # On a GPU, transformers would fetch compiled kernels from the hub and run them.
            use_kernels=False,
            **options,
        )

    model, report = load()
    # A file may hold the bare encoder.
    known = {*model.state_dict(), *model.base_model.state_dict()}
    keys = [*(model.state_dict().keys() - report["missing_keys"]), *sorted(report["unexpected_keys"])]
    if prefix := wrapper_prefix(keys, known.__contains__, f"'{name}'"):
        model, report = load(f"^{re.escape(prefix)}")
    causes = {key: f"its weights lack {key}" for key in report["missing_keys"]}
    for key, stored, wanted in report["mismatched_keys"]:
        causes[key] = (
            f"{key} has the shape {tuple(stored)} in its weights, and {tuple(wanted)} by config.json"
        )
    in_order = {key: causes[key] for key in model.state_dict() if key in causes}
    return Loaded(model, in_order, sorted(report["unexpected_keys"]))


def refuse_random(name: str, loaded: Loaded, needed: list[str], advice: str = "") -> None:
    if not (random := [key for key in needed if key in loaded.random]):
        return
    others = f" So would {len(random) - 1} other tensors." if len(random) > 1 else ""
    instead = (
        f" The weights hold {loaded.unused[0]}, for one." if len(loaded.unused) >= len(random) > 2 else ""
    )
    raise InputError(
        f"'{name}' would not load whole: {loaded.random[random[0]]}, so that would be random."
        f"{others}{instead}{advice}"
    )
