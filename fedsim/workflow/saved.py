"""Files of bare weights, and the model that gives them their architecture and their names."""

from collections.abc import Sequence
from pathlib import Path

from fedsim.base.errors import InputError
from fedsim.base.tensors import Tensors
from fedsim.config.loading import load_config
from fedsim.data.tasks import find_task, task_for_head, tasks
from fedsim.defense.agreed import AgreedModel
from fedsim.foreign.names import Naming, is_list
from fedsim.models import Model
from fedsim.models.adapters import as_peft_model
from fedsim.models.building import load_encoder
from fedsim.models.families import family_of
from fedsim.models.hub import load_model_config
from fedsim.models.names import unwrapped
from fedsim.planning.model import labels_of_head, plan_model, read_checkpoint


def plan_for(arrays: Tensors, path: Path, model_name: str, task: str | None) -> AgreedModel:
    """The model `model_name`, with a head as wide as the one in the file."""
    config = load_config({"model": model_name})
    checkpoint = read_checkpoint(config.model)
    if not (task := task or checkpoint.task or _causal_task(checkpoint.base)):
        options = " or ".join(f"--set task={name}" for name in tasks())
        raise InputError(f"'{model_name}' has no head. Add {options}.")
    if task not in tasks():
        raise InputError(f"'{model_name}' has a head for {task}, which is no task of fedsim's.")
    family = family_of(load_model_config(checkpoint.base))
    outputs = [f"{layer}.weight" for layer in (family.sequence_head.output, family.token_head)]
    labels = checkpoint.labels if checkpoint.suits(task) else None
    if not is_list(arrays):
        head = dict(zip(unwrapped(arrays, outputs, str(path)), arrays.values(), strict=True))
    else:
        # The output layer is the last of a model. An adapter states its own.
        matrices = [arrays[key] for key in sorted(arrays, key=int) if arrays[key].dim() == 2]
        head = dict(zip(outputs, matrices[-1:], strict=False)) if checkpoint.adapter is None else {}
    labels = () if find_task(task).is_self_supervised else labels_of_head(head, labels, family) or labels
    if labels is None:
        raise InputError(f"Neither {path} nor '{model_name}' holds a head for {task}.")
    return plan_model(config.model_copy(update={"task": task}), checkpoint, labels)


def _causal_task(name: str) -> str | None:
    config = load_model_config(name)
    task = task_for_head((config.architectures or [""])[0], config)
    return task.name if task and task.is_causal else None


def naming_for(plan: AgreedModel, model: Model, names: Sequence[str] | None) -> Naming:
    """With an adapter, lists follow the order of peft's own model."""
    if plan.adapter_folder:
        model = as_peft_model(
            load_encoder(plan.name, plan.task, plan.labels, plan.seed).model, plan.adapter_folder
        )
    return Naming(model, names)


def refuse_gaps(tensors: Tensors, path: Path, plan: AgreedModel, naming: Naming) -> None:
    """What the file lacks comes from the model, and must not be random there."""
    if read_checkpoint(plan.adapter_folder or plan.name).suits(plan.task):
        return
    random = load_encoder(plan.name, plan.task, plan.labels, plan.seed).random
    if gaps := [name for name in random if name not in tensors and not naming.is_copy(name)]:
        raise InputError(f"Neither {path} nor '{plan.adapter_folder or plan.name}' holds {gaps[0]}.")
