"""A saved `model/` whose tuning changed the architecture, such as `private_head`'s, as it trained.

Its stock form differs from the base in tensors that never trained, and a test of those would find nothing.
"""

from pathlib import Path

from fedsim.base.errors import InputError
from fedsim.base.files import read_tensors
from fedsim.base.plugins import names_code
from fedsim.base.tensors import Tensors
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.loading import load_tunings
from fedsim.defense.trained import MERGED_TENSORS, PLAN, STOCK_WEIGHTS, TUNED_WEIGHTS
from fedsim.models import trained_tensors
from fedsim.models.families import family_of
from fedsim.planning.model import build_checked
from fedsim.workflow.pair import same_weights
from fedsim.workflow.tuned import Tuned


def plan_to_rebuild(
    name: str, base: str, task: str | None, labels: tuple[str, ...] | None
) -> AgreedModel | None:
    """None for any other model. A folder's own code is never run."""
    if not Path(name, PLAN).is_file():
        return None
    plan = AgreedModel.load(Path(name, PLAN))
    if barred := [entry.name for entry in plan.tunings if names_code(entry.name)]:
        raise InputError(
            f"'{name}' was built by {barred[0]}, and cannot be audited without that code. Attack its run"
            " instead: fedsim attack RUN --load-defense-code"
        )
    is_stock = Path(name, STOCK_WEIGHTS).is_file()
    if is_stock and all(tuning.undoable for tuning in load_tunings(plan.tunings)):
        return None
    if (task or plan.task, labels or plan.labels) != (plan.task, plan.labels):
        raise InputError(f"'{name}' states its own task and labels. Drop `task` and `labels`.")
    return plan.model_copy(update={"name": base})


def load_rebuilt(plan: AgreedModel, name: str) -> Tuned:
    model, files = build_checked(plan, 3), (STOCK_WEIGHTS, TUNED_WEIGHTS, MERGED_TENSORS)
    stored: Tensors = {}
    for file in filter(Path.is_file, (Path(name, each) for each in files)):
        stored |= read_tensors(file)
    first, family = trained_tensors(model), family_of(model.config)
    if missing := sorted(first.keys() - stored.keys()):
        raise InputError(f"'{name}' lacks {missing[0]}. Audit the whole folder, with its {MERGED_TENSORS}.")
    for key, tensor in model.named_parameters():
        fits = key in stored and stored[key].shape == tensor.shape
        is_frozen = key not in first and not family.is_in_head(key)
        if not fits or (is_frozen and not same_weights(tensor.detach(), stored[key])):
            raise InputError(f"'{plan.name}' is not the base of '{name}': they differ in {key}.")
    first = {key: tensor.detach().clone() for key, tensor in first.items()}
    last = {key: stored[key] for key in first}
    model.load_state_dict(last, strict=False)
    return Tuned(model.eval(), plan.tokenizer(), first, last, (), plan.tunings)
