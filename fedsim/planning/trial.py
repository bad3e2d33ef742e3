"""One step under each defense that computes the gradient itself, before the run starts."""

from collections.abc import Sequence

from fedsim.base.errors import InputError
from fedsim.data.encoding import Encoded
from fedsim.defense.base import overrides
from fedsim.defense.stacking import Listed
from fedsim.models import Model
from fedsim.training.batches import Batch
from fedsim.training.local import train_locally
from fedsim.training.settings import Training


def try_step(model: Model, stack: Sequence[Listed], training: Training, records: Sequence[Encoded]) -> None:
    """The weights stay as they are. `training` must come from a client without a memory file."""
    try:
        train_locally(model, [Batch.of(records, model)], training.replace(upload="gradients"), seed=0)
    except Exception as error:
        names = " and ".join(listed.name for listed in stack if overrides(listed.mod, "configure"))
        raise InputError(
            f"This {model.config.model_type} model cannot be trained under {names}: a trial step raised "
            f"{type(error).__name__}: {error}\nChoose another model or defense."
        ) from error
