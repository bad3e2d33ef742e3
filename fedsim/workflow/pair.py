"""`fedsim import`: a capture from two files of weights."""

import shlex
from pathlib import Path

import torch

from fedsim.attack.unused_rows import narrowest
from fedsim.base import terminal
from fedsim.base.errors import InputError
from fedsim.base.files import read_tensors
from fedsim.base.tensors import Tensors
from fedsim.config.loading import load_config
from fedsim.config.validation import validate
from fedsim.data.tasks import TaskName, find_task, tasks
from fedsim.foreign.recorder import Declared, Recorder
from fedsim.models.building import load_encoder
from fedsim.models.hub import hub_access
from fedsim.models.names import is_adapter_tensor, plain_name
from fedsim.planning.adapter import check_adapter
from fedsim.planning.model import build_checked, labels_of_head, plan_model, read_checkpoint
from fedsim.store.folder import refuse_existing


class PairSettings(Declared):
    # None: that of the model's own head.
    task: TaskName | None = None
    offline: bool = False


def import_pair(before: Path, after: Path, model_name: str, out: Path, options: dict[str, object]) -> None:
    if "epochs" in options:
        raise InputError("Two files do not say how many examples an epoch has. Give `steps`.")
    settings = validate(PairSettings, {"steps": 1, **options}, "--set")
    refuse_existing(out)
    sent, reply = _read(before), _read(after)
    _check_pair(sent, reply, before, after)
    with hub_access(settings.offline):
        config = load_config({"model": model_name})
        checkpoint = read_checkpoint(config.model)
        if not (task := settings.task or checkpoint.task):
            options_to_add = " or ".join(f"--set task={name}" for name in tasks())
            raise InputError(f"'{model_name}' has no head. Add {options_to_add}.")
        if task not in tasks():
            raise InputError(f"'{model_name}' has a head for {task}, which is no task of fedsim's.")
        labels = checkpoint.labels if checkpoint.suits(task) else None
        labels = () if find_task(task).is_self_supervised else labels_of_head(sent, labels) or labels
        if labels is None:
            raise InputError(f"Neither {before} nor '{model_name}' holds a head for {task}.")
        plan = plan_model(config.model_copy(update={"task": task}), checkpoint, labels)
        model = build_checked(plan, settings.max_length or 3)
        # Drop the warnings: they are about random tensors, which the two files replace.
        check_adapter(plan, model)
        recorder = Recorder(model.requires_grad_(True), plan.tokenizer(), settings)
    state = recorder.naming.state
    for name in [name for name in sent if name not in state]:
        # Such as a pooler that the task does not use.
        if not same_weights(sent.pop(name), reply.pop(name)):
            hint = " For LoRA, give the adapter's folder as --model." if is_adapter_tensor(name) else ""
            raise InputError(f"{before} holds the trained tensor {name}, which '{model_name}' lacks.{hint}")
    random = load_encoder(plan.name, task, labels, plan.seed).random if not checkpoint.suits(task) else {}
    if fresh := [name for name in random if name not in sent and not recorder.naming.is_copy(name)]:
        raise InputError(f"Neither {before} nor '{model_name}' holds {fresh[0]}.")
    recorder.refuse_other_upload(recorder.naming.named(sent), reply, str(after))
    folder = recorder.open(out)
    recorder.keep([recorder.describe({"client": None}, recorder.sent(1, sent), reply)])
    recorder.finish()
    terminal.say(f"Captured. Now run: fedsim attack {shlex.quote(str(folder.path))}")


def _read(path: Path) -> Tensors:
    tensors = {plain_name(name): tensor for name, tensor in read_tensors(path).items()}
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.float().isfinite().all():
            raise InputError(f"{path} holds NaN or infinity in {name}.")
    return tensors


def same_weights(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Whether the tensors are equal, but for rounding where the files differ in precision."""
    before, after = narrowest(before), narrowest(after)
    if before.dtype == after.dtype:
        return torch.equal(before, after)
    formats = [torch.finfo(each.dtype) for each in (before, after)]
    error = sum(each.eps for each in formats) / 2
    return torch.allclose(before.double(), after.double(), error, error * max(each.tiny for each in formats))


def _check_pair(sent: Tensors, reply: Tensors, before: Path, after: Path) -> None:
    for name in sorted(sent.keys() | reply.keys()):
        if name not in sent or name not in reply or sent[name].shape != reply[name].shape:
            raise InputError(
                f"{before} and {after} are not one model: {name} is missing from one, or has another shape."
            )
    if all(same_weights(sent[name], reply[name]) for name in sent):
        raise InputError(f"{before} and {after} hold the same weights, so there is no update to attack.")
