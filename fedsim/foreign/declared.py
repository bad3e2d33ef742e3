"""How the clients of another app train, which a server knows and an update does not show."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from pydantic import Field, model_validator

from fedsim.base.errors import InputError
from fedsim.config.schema import Count, OptimizerName, PluginEntry, TrainerKeys, Upload
from fedsim.data.records import Language
from fedsim.models.hub import refuse_damaged
from fedsim.models.weight_files import read_pickle
from fedsim.training.trainer import trainer_keys


class Declared(TrainerKeys):
    """`training_arguments`, as an object or a file, gives the keys that are not set."""

    # Of one backward pass.
    batch_size: Count
    optimizer: OptimizerName
    lr: float = Field(gt=0)
    # One of these two. Epochs become steps through the count of examples in each reply.
    steps: Count | None = None
    epochs: Count | None = None
    # None: as many as the model reads.
    max_length: int | None = Field(None, ge=3)
    dropout: bool = True
    # Whether records are pairs of texts, and get token_type_ids. The update or `RecordTruth` may show both.
    pairs: bool = False
    segment_ids: bool = True
    # Whether a language model learns from answers alone. Files of candidates are read accordingly.
    answers_only: bool = False
    upload: Upload = "weights"
    language: Language = "en"
    # The defenses that the clients run, so that attacks allow for them and a control is made.
    defenses: tuple[PluginEntry, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _with_training_arguments(cls, given: dict[str, Any]) -> dict[str, Any]:
        own = dict(given)
        if (arguments := own.pop("training_arguments", None)) is None:
            return own
        keys = _stored_keys(Path(arguments)) if isinstance(arguments, str | Path) else trainer_keys(arguments)
        return keys | (dict.fromkeys(("steps", "epochs")) if own.keys() & {"steps", "epochs"} else {}) | own

    @model_validator(mode="after")
    def _steps_or_epochs(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs.")
        return self


def _stored_keys(path: Path) -> dict[str, Any]:
    """From the training_args.bin that `Trainer` saves, or the JSON of `to_json_string()`."""
    if path.suffix == ".json":
        refuse_damaged(path)
        stored = json.loads(path.read_bytes())
    else:
        stored = getattr(read_pickle(path), "__dict__", {})
    try:
        # transformers 4 keeps a share of the steps under a key of its own.
        warm_up = stored["warmup_steps"] or stored.get("warmup_ratio") or 0
        return trainer_keys(SimpleNamespace(**stored | {"warmup_steps": warm_up}))
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} does not hold transformers' TrainingArguments: {error!r}") from error
