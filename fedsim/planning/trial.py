"""One step under each defense that computes the gradient itself, before the run starts."""

from collections.abc import Sequence

from fedsim.base.errors import InputError
from fedsim.client.round import ClientRound
from fedsim.data.encoding import as_given, encode
from fedsim.data.records import PAIR_SEPARATOR, Record
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.base import Client, overrides
from fedsim.defense.stacking import Listed
from fedsim.models import Model, Tokenizer, trained_tensors
from fedsim.training.settings import Training

# Made-up text, since an error is printed and might quote the client's.
_TEXTS = ("The first record.", "The second record is a good deal longer than the first.")


def try_step(
    model: Model, tokenizer: Tokenizer, plan: AgreedModel, stack: Sequence[Listed], training: Training
) -> None:
    """The weights stay as they are. `training` must come from a client without a memory file."""
    texts = [PAIR_SEPARATOR.join([text, text]) for text in _TEXTS] if plan.answers_only else _TEXTS
    records = [Record(text, next(iter(plan.labels), None)) for text in texts]
    encoded = encode(records, tokenizer, task=plan.task, labels=plan.labels, max_length=training.max_length)
    batches = [as_given(encoded, tokenizer, plan.task, seed=0)]
    trial = ClientRound(model, lambda _: batches, training.replace(upload="gradients"), Client("trial", 2), 0)
    try:
        trial.answer(trained_tensors(model))
    except Exception as error:
        names = " and ".join(listed.name for listed in stack if overrides(listed.mod, "configure"))
        raise InputError(
            f"This {model.config.model_type} model cannot be trained under {names}: a trial step raised "
            f"{type(error).__name__}: {error}\nChoose another model or defense."
        ) from error
