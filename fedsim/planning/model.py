"""From the config's `model` to the model that the federation agrees on."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.base.errors import InputError
from fedsim.base.tensors import Tensors
from fedsim.config.schema import Config
from fedsim.data.tasks import find_task, task_for_head, tasks
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.stacking import load_stack, tunings_of
from fedsim.models import Model, ModelConfig, adapters
from fedsim.models.building import load_encoder
from fedsim.models.families import Family, family_among, family_of
from fedsim.models.hub import load_model_config
from fedsim.models.supported import check_supported


@dataclass(frozen=True)
class Checkpoint:
    base: str
    adapter: dict[str, Any] | None
    # What its trained head is for, which may be no task of fedsim's, and its labels. None without a head.
    task: str | None
    labels: tuple[str, ...] | None
    # An adapter never says which loss its head was trained with, and many checkpoints do not.
    states_its_loss: bool = True

    def suits(self, task: str) -> bool:
        head_task = None if self.states_its_loss else tasks().get(self.task or "")
        return self.task == task or bool(head_task and head_task.head == find_task(task).head)


def read_checkpoint(name: str, adapter_base: str | None = None) -> Checkpoint:
    """`adapter_base` takes the place of the base that an adapter names."""
    adapter = adapters.read_adapter_config(name) if adapters.is_adapter(name) else None
    base = adapter_base or adapter["base_model_name_or_path"] if adapter else name
    if adapter and not adapter_base and Path(name, base).is_dir():
        base = str(Path(name, base).resolve())
    has_own_config = adapter and Path(name, "config.json").is_file()
    config = load_model_config(name if has_own_config else base)
    check_supported(config)
    architecture = (config.architectures or [""])[0]
    labels = tuple(str(config.id2label[index]) for index in sorted(config.id2label))
    if adapter and (own_labels := labels_of_head(adapters.adapter_tensors(name), labels)):
        labels = own_labels
        config.id2label = dict(enumerate(labels))
        kind = adapter.get("task_type")
        heads = (task.head for task in tasks().values() if kind and task.adapter_type == kind)
        architecture = next((f"For{head}" for head in heads), architecture)
    purpose = _purpose(architecture, config)
    options = adapters.adapter_options(adapter) if adapter else None
    return Checkpoint(base, options, purpose, labels if purpose else None, config.problem_type is not None)


def _purpose(architecture: str, config: ModelConfig) -> str | None:
    if task := task_for_head(architecture, config):
        return None if task.is_self_supervised else task.name
    if any(architecture.endswith(f"For{task.head}") for task in tasks().values()):
        return config.problem_type if config.num_labels > 1 else "regression"
    return None


def labels_of_head(
    tensors: Tensors, known: tuple[str, ...] | None, family: Family | None = None
) -> tuple[str, ...] | None:
    """None if there is no head among the tensors. Files of tensors do not store the labels' names."""
    weight = tensors.get(f"{(family or family_among(tensors)).output_layer(tensors)}.weight")
    if weight is None:
        return None
    return (
        known if known and len(known) == len(weight) else tuple(f"LABEL_{row}" for row in range(len(weight)))
    )


def fixed_labels(config: Config, checkpoint: Checkpoint) -> tuple[str, ...] | None:
    """The labels in the order of the head's outputs, where the config or a trained head settles them."""
    if find_task(config.task).is_self_supervised:
        if config.labels or config.label_map:
            raise InputError(
                f"`task: {config.task}` learns from the text alone. Drop `labels` and `label_map`."
            )
        return ()
    if checkpoint.labels is None or config.head == "new":
        if checkpoint.adapter is not None and config.head == "new":
            raise InputError("An adapter comes with its head. Drop `head: new`, or name the base model.")
        return config.labels
    if not checkpoint.suits(config.task):
        its_own = f"`task: {checkpoint.task}`, or " if checkpoint.task in tasks() else ""
        raise InputError(
            f"'{config.model}' has a trained head for {checkpoint.task}, but task is {config.task}. "
            f"Set {its_own}`head: new` to train another."
        )
    if config.labels and len(config.labels) != len(checkpoint.labels):
        raise InputError(
            f"`labels` names {len(config.labels)}, but the head of '{config.model}' has "
            f"{len(checkpoint.labels)}. Name them all in its order, or set `head: new`."
        )
    return config.labels or checkpoint.labels


def plan_model(config: Config, checkpoint: Checkpoint, labels: tuple[str, ...]) -> AgreedModel:
    tunings = tunings_of(load_stack(config.defenses))
    if checkpoint.adapter is not None and tunings:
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
        pairs=any(len(entry.texts) == 2 for entry in config.clients.values()),
        long_text=config.long_text,
        answers_only=config.answers_only,
        chat_template=config.chat_template,
        label_map=config.label_map,
        adapter=checkpoint.adapter,
        adapter_folder=None if checkpoint.adapter is None else config.model,
    )


def head_warnings(config: Config, checkpoint: Checkpoint) -> list[str]:
    task = find_task(config.task)
    if not task.is_self_supervised or config.head == "new":
        return []
    if not load_encoder(checkpoint.base, task.name, (), config.seed).random:
        return []
    kind = "language-model" if task.is_causal else "masked-LM"
    return [f"'{checkpoint.base}' holds no {kind} head, so a new, random one is trained and audited."]


def build_checked(plan: AgreedModel, max_length: int) -> Model:
    """Building the model also fetches it."""
    try:
        model = plan.build()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot set up the model '{plan.name}': {error}") from error
    positions = family_of(model.config).longest_input(model)
    if max_length > positions:
        raise InputError(
            f"max_length is {max_length}, but '{plan.name}' reads at most {positions} tokens. Lower it."
        )
    return model
