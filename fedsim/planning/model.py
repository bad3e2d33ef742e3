"""From the config's `model` to the model that the federation agrees on."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from fedsim.base.errors import InputError
from fedsim.config.schema import Config
from fedsim.data.records import Task
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.stacking import load_stack, tunings_of
from fedsim.models import Model, adapters, first_position, from_pretrained, task_of

_ADAPTER_TASKS: dict[Any, Task] = {"SEQ_CLS": "classification", "TOKEN_CLS": "ner"}
OUTPUT_LAYERS = ("classifier.weight", "classifier.out_proj.weight")


@dataclass(frozen=True)
class Checkpoint:
    base: str
    adapter: dict[str, Any] | None
    # What its trained head is for, and that head's labels. None where it has no head.
    task: Task | None
    labels: tuple[str, ...] | None


def read_checkpoint(name: str) -> Checkpoint:
    adapter = adapters.read_adapter_config(name) if adapters.is_adapter(name) else None
    base = adapter["base_model_name_or_path"] if adapter else name
    if adapter and Path(name, base).is_dir():
        base = str(Path(name, base).resolve())
    own = adapter and Path(name, "config.json").is_file()
    config = from_pretrained(transformers.AutoConfig.from_pretrained, name if own else base)
    task = task_of((config.architectures or [""])[0])
    labels = tuple(str(config.id2label[index]) for index in sorted(config.id2label))
    if adapter:
        tensors = adapters.adapter_tensors(name)
        for classes in (len(tensors[layer]) for layer in OUTPUT_LAYERS if layer in tensors):
            task = _ADAPTER_TASKS.get(adapter.get("task_type"), task)
            # peft does not store the labels' names.
            labels = labels if len(labels) == classes else tuple(f"LABEL_{index}" for index in range(classes))
    return Checkpoint(
        base, adapters.shaping_part(adapter) if adapter else None, task, labels if task else None
    )


def fixed_labels(config: Config, checkpoint: Checkpoint) -> tuple[str, ...] | None:
    """The labels in the order of the head's outputs, where the config or a trained head settles them."""
    if checkpoint.labels is None or config.head == "new":
        if checkpoint.adapter and config.head == "new":
            raise InputError("An adapter comes with its head. Drop `head: new`, or name the base model.")
        return config.labels
    if checkpoint.task != config.task:
        raise InputError(
            f"'{config.model}' has a trained head for {checkpoint.task}, but task is {config.task}. "
            f"Set `task: {checkpoint.task}`, or `head: new` to train another."
        )
    if config.labels and len(config.labels) != len(checkpoint.labels):
        raise InputError(
            f"`labels` names {len(config.labels)}, but the head of '{config.model}' has "
            f"{len(checkpoint.labels)}. Name them all in its order, or set `head: new`."
        )
    return config.labels or checkpoint.labels


def plan_model(config: Config, checkpoint: Checkpoint, labels: tuple[str, ...]) -> AgreedModel:
    tunings = tunings_of(load_stack(config.defenses))
    if checkpoint.adapter and tunings:
        raise InputError(
            f"The adapter in {config.model} decides what trains. Drop the defense {tunings[0].name}."
        )
    return AgreedModel(
        name=checkpoint.base,
        task=config.task,
        language=config.language,
        labels=labels,
        tunings=tuple(listed.entry for listed in tunings),
        seed=config.seed,
        run_id=secrets.token_hex(8),
        new_head=config.head == "new",
        adapter=checkpoint.adapter,
        adapter_folder=config.model if checkpoint.adapter else None,
    )


def build_checked(plan: AgreedModel, max_length: int) -> Model:
    """Building the model also fetches it."""
    try:
        model = plan.build()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot set up the model '{plan.name}': {error}") from error
    if not hasattr(getattr(model.base_model, "embeddings", None), "word_embeddings"):
        raise InputError(
            f"'{plan.name}' is a {model.config.model_type} model. Use an encoder such as BERT, RoBERTa "
            "or DistilBERT."
        )
    positions = model.config.max_position_embeddings - first_position(model)
    if max_length > positions:
        raise InputError(
            f"max_length is {max_length}, but '{plan.name}' reads at most {positions} tokens. Lower it."
        )
    return model
