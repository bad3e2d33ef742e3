"""`fedsim import`: a capture from two files of weights."""

import shlex
from pathlib import Path

import torch

from fedsim.attack.unused_rows import narrowest
from fedsim.base import terminal
from fedsim.base.errors import InputError
from fedsim.base.tensors import Tensors
from fedsim.config.schema import Count
from fedsim.config.validation import validate
from fedsim.data.tasks import TaskName
from fedsim.foreign.declared import Declared
from fedsim.foreign.recorder import Recorder
from fedsim.models.hub import hub_access
from fedsim.models.names import is_adapter_tensor
from fedsim.models.weight_files import read_weights
from fedsim.planning.adapter import check_adapter
from fedsim.planning.model import build_checked
from fedsim.store.folder import refuse_existing
from fedsim.workflow.saved import naming_for, plan_for, refuse_gaps


class PairSettings(Declared):
    # None: that of the model's own head.
    task: TaskName | None = None
    # The client's number of training records.
    examples: Count | None = None
    # The order of a list of arrays.
    names: tuple[str, ...] | None = None
    offline: bool = False


def import_pair(before: Path, after: Path, model_name: str, out: Path, options: dict[str, object]) -> None:
    steps = {} if options.keys() & {"epochs", "training_arguments"} else {"steps": 1}
    settings = validate(PairSettings, {**steps, **options}, "--set")
    if settings.epochs and not settings.examples:
        raise InputError("Two files do not say how many examples an epoch has. Set `examples`, or `steps`.")
    refuse_existing(out)
    sent, reply = read_weights(before), read_weights(after)
    with hub_access(settings.offline):
        plan = plan_for(sent, before, model_name, settings.task)
        model = build_checked(plan, settings.max_length or 3)
        # Drop the warnings: they are about random tensors, which the two files replace.
        check_adapter(plan, model)
        recorder = Recorder(model.requires_grad_(True), plan.tokenizer(), settings)
        naming = naming_for(plan, model, settings.names)
        sent, reply = naming.renamed(sent, str(before)), naming.renamed(reply, str(after))
        _check_pair(sent, reply, before, after)
        for name in [name for name in sent if name not in recorder.naming.state]:
            # Such as a pooler that the task does not use.
            if not same_weights(sent.pop(name), reply.pop(name)):
                hint = " Give the adapter's folder as --model." if is_adapter_tensor(name) else ""
                raise InputError(
                    f"{before} holds the trained tensor {name}, which '{model_name}' lacks.{hint}"
                )
        refuse_gaps(sent, before, plan, naming)
    sent, reply = recorder.naming.named(sent, str(before)), recorder.naming.named(reply, str(after))
    recorder.refuse_other_upload(sent, reply, str(after))
    # Settings that cannot be are refused before there is a folder.
    recorder.training(settings.examples)
    folder = recorder.open(out)
    recorder.keep([recorder.describe({"client": settings.examples}, recorder.sent(1, sent), reply)])
    recorder.finish()
    terminal.say(f"Captured. Now run: fedsim attack {shlex.quote(str(folder.path))}")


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
