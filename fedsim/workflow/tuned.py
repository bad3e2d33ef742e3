"""A fine-tuned checkpoint or adapter beside its base: which tensors changed, and from what."""

import statistics
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

from fedsim.attack.released import noise_share, public_start
from fedsim.attack.unused_rows import narrowest
from fedsim.base.errors import InputError
from fedsim.base.seeds import seeded
from fedsim.base.tensors import Tensors
from fedsim.config.schema import PluginEntry
from fedsim.data.tasks import task_for_head, tasks
from fedsim.defense.agreed import AgreedModel
from fedsim.foreign.names import Naming
from fedsim.models import Model, Tokenizer, adapters
from fedsim.models.building import load_encoder
from fedsim.models.families import family_among
from fedsim.models.hub import adapter_on_disk, fingerprint, load_model_config, load_tokenizer, quietly
from fedsim.models.names import PROMPT, is_adapter_tensor, without_adapter
from fedsim.planning.adapter import check_adapter
from fedsim.planning.model import Checkpoint, build_checked, read_checkpoint
from fedsim.workflow.pair import same_weights
from fedsim.workflow.saved import refuse_gaps

# Fine-tuning leaves a matrix at a cosine near 1 to its start, and unrelated weights are near 0.
_LEAST_COSINE = 0.5
# As a share of a matrix's norm. Fine-tuning on a few thousand records moves it by a few hundredths.
_FAR = 0.1
# peft's ways to start an adapter with a product of zero, on the base as it is.
_PLAIN_STARTS = (True, "gaussian", "eva")


@dataclass(frozen=True)
class Tuned:
    """`model` has the final weights, and `requires_grad` on the tensors of `first` and `last`."""

    model: Model
    tokenizer: Tokenizer
    first: Tensors
    last: Tensors
    weaknesses: tuple[str, ...]
    # Those of fedsim's that gave it its architecture.
    tunings: tuple[PluginEntry, ...] = ()


def read_tuned(name: str, base: str, task: str | None) -> tuple[str, Checkpoint, str]:
    """Where the model lies, what it says of itself, and its task."""
    name = adapter_on_disk(name) or name
    checkpoint = read_checkpoint(name, base)
    config = load_model_config(checkpoint.base)
    has_own_kind = checkpoint.task or (checkpoint.adapter or {}).get("task_type") in ("SEQ_CLS", "TOKEN_CLS")
    pretrained = None if has_own_kind else task_for_head((config.architectures or [""])[0], config)
    if not (its_own := checkpoint.task or (pretrained and pretrained.name)):
        raise InputError(
            f"'{name}' holds no head, and the test needs the loss that it was trained with. Save the whole"
            " model, or an adapter with `modules_to_save`."
        )
    if its_own not in tasks():
        raise InputError(f"'{name}' has a head for {its_own}, which is no task of fedsim's.")
    if task and task != its_own and not checkpoint.suits(task):
        raise InputError(f"'{name}' has a head for {its_own}, but task is {task}.")
    return name, checkpoint, task or its_own


def load_tuned(plan: AgreedModel, base: str, max_length: int | None) -> Tuned:
    name = plan.adapter_folder or plan.name
    for option in ("init_lora_weights", "init_ia3_weights"):
        if (start := (plan.adapter or {}).get(option, True)) not in _PLAIN_STARTS:
            raise InputError(
                f"The adapter in {name} did not start at zero ({option}={start}). Merge it into its"
                " base with peft's merge_and_unload(), and audit that model."
            )
    model = build_checked(plan, max_length or 3)
    if gaps := check_adapter(plan, model):
        raise InputError(f"{gaps[0]} That would not be the model that was trained. Save it whole.")
    return _beside_its_base(model, plan, name, base)


def load_tuned_file(plan: AgreedModel, path: Path, arrays: Tensors, max_length: int | None) -> Tuned:
    """`plan` names the base, which gives the file its architecture and all that it lacks."""
    model = build_checked(plan, max_length or 3)
    naming = Naming(model)
    tensors = naming.named(arrays, str(path))
    refuse_gaps(tensors, path, plan, naming)
    model.load_state_dict(tensors, strict=False)
    return _beside_its_base(model, plan, str(path), plan.name)


def _beside_its_base(model: Model, plan: AgreedModel, name: str, base: str) -> Tuned:
    fresh, random, _ = load_encoder(base, plan.task, plan.labels, plan.seed, new_head=True)
    size, known = model.config.vocab_size, fresh.config.vocab_size
    if size > known or plan.adapter is not None:
        # As in the training, a new token's row starts near the mean of the others.
        with seeded(plan.seed), quietly():
            fresh.resize_token_embeddings(size)
    if plan.adapter is not None:
        adapters.inject_adapter(fresh, plan.adapter)
    state, last = fresh.state_dict(), {key: each.detach() for key, each in model.named_parameters()}
    first = {key: _start(key, state, tensor, name, base) for key, tensor in last.items()}
    # A frozen table may have grown all the same.
    rows = {key: slice(known if len(last[key]) == size else None) for key in last}
    changed = [key for key in last if not same_weights(first[key][rows[key]], last[key][rows[key]])]
    drawn = {key for key in last if without_adapter(key) in random and last[key].dim() > 1}
    if all(key in drawn or ".lora_A." in key or ".lora_embedding_B" in key for key in changed):
        raise InputError(f"'{name}' has the weights of '{base}', so there is no training to audit.")
    first, last = ({key: tensors[key].clone() for key in changed} for tensors in (first, last))
    weaknesses = _distance(first, last, drawn, name, base) + _other_base(plan, base)
    if PROMPT in last:
        first[PROMPT] = last[PROMPT].clone()
        weaknesses += ("a prompt whose first values are unknown",)
    for key, tensor in model.named_parameters():
        tensor.requires_grad_(key in last)
    narrowed = {key: narrowest(tensor) for key, tensor in last.items()}
    is_rounded = all(tensor.element_size() < 4 for tensor in narrowed.values())
    tokenizer = _tokenizer(plan.adapter_folder or plan.name, base, size > known)
    return Tuned(model, tokenizer, public_start(first, last), narrowed if is_rounded else last, weaknesses)


def _start(key: str, state: Tensors, last: torch.Tensor, name: str, base: str) -> torch.Tensor:
    if (first := state.get(key)) is None:
        raise InputError(f"'{base}' is not the base of '{name}': it lacks {key}.")
    if first.shape != last.shape:
        raise InputError(
            f"'{base}' is not the base of '{name}': {key} has the shape {tuple(first.shape)} there, and"
            f" {tuple(last.shape)} here."
        )
    return first


def _distance(first: Tensors, last: Tensors, drawn: set[str], name: str, base: str) -> tuple[str, ...]:
    """Refuses unrelated weights. A relative of the true base shows only by its distance."""
    keys = [key for key in last.keys() - drawn if last[key].dim() == 2 and not is_adapter_tensor(key)]
    keys = [key for key in sorted(keys) if family_among(last).is_in_encoder(key)]
    if not keys:
        return ()
    cosine = statistics.median(
        float(F.cosine_similarity(first[k].flatten(), last[k].flatten(), 0)) for k in keys
    )
    if cosine < _LEAST_COSINE:
        raise InputError(f"'{base}' is not the base of '{name}': their weights are unrelated.")
    update = {key: last[key] - first[key] for key in keys}
    distance = statistics.median(float(update[key].norm() / first[key].norm()) for key in keys)
    if distance > _FAR and distance * (1 - noise_share(update)) ** 0.5 > _FAR:
        return ("weights that lie far from the base, which may be the wrong one",)
    return ()


def _other_base(plan: AgreedModel, base: str) -> tuple[str, ...]:
    """An adapter's weights do not show whether the base is the right one."""
    if not plan.adapter_folder:
        return ()
    named = adapters.read_adapter_config(plan.adapter_folder)["base_model_name_or_path"]
    if Path(named).name == Path(base).name or fingerprint(named) == fingerprint(base):
        return ()
    return ("a base other than the one that the adapter names",)


def _tokenizer(name: str, base: str, has_grown: bool) -> Tokenizer:
    try:
        own = load_tokenizer(name)
    except InputError:
        if has_grown:
            raise InputError(
                f"'{name}' has more tokens than '{base}', and no tokenizer. Save that beside the model."
            ) from None
        return load_tokenizer(base)
    if not load_tokenizer(base).get_vocab().items() <= own.get_vocab().items():
        raise InputError(f"'{base}' is not the base of '{name}': they number their tokens differently.")
    return own
