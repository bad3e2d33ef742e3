"""The base classes of defenses. docs/extending.md shows how to write one."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from filelock import FileLock

from fedsim.base.files import read_json, write_json
from fedsim.base.options import Options
from fedsim.base.tensors import Tensors
from fedsim.config.schema import Config
from fedsim.data.people import PrivacyUnit, count_people, privacy_unit
from fedsim.data.records import Record
from fedsim.defense.signal import Signal
from fedsim.defense.view import View
from fedsim.models import Model
from fedsim.store.plans import MaskingSettings
from fedsim.training.settings import Training

if TYPE_CHECKING:
    from flwr.app import Context, Message

    from fedsim.defense.agreed import AgreedModel

# The key under which a defense that reports an epsilon remembers its account.
_PRIVACY = "privacy"


class Strength(NamedTuple):
    """What a study sweeps.

    Args:
        option, weakest, strongest: A field of the defense, and the ends of its range.
    """

    option: str
    weakest: float
    strongest: float


@dataclass(frozen=True)
class Client:
    """The client that a defense runs on.

    Args:
        name, records: Its name, and its number of training records.
        round, rounds: This round, from 1, and the run's number.
        memory_file: Without one, the memory lasts as long as this object.
        model: The `AgreedModel`.
        people: How many people the training records belong to. By default, one for each.
        unit: What an epsilon protects if each person is clipped as one: `person`, or `record` where nothing
            says whose the records are.
    """

    name: str
    records: int
    round: int = 1
    rounds: int = 1
    memory_file: Path | None = None
    model: "AgreedModel | None" = None
    people: int = 0
    unit: PrivacyUnit = "record"
    _memory: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "people", self.people or self.records)

    def holding(self, train: Sequence[Record]) -> "Client":
        """A new client with the `records`, `people` and `unit` of these training records."""
        return replace(self, records=len(train), people=count_people(train), unit=privacy_unit(train))

    def drawn_from(self, training: Training) -> int:
        """How many people, or records, its batches are drawn from."""
        return self.people if training.by_person else self.records

    def recall(self, key: str) -> Any:
        """What `remember` stored in any round or process, or None."""
        if self.memory_file and self.memory_file.exists():
            self._memory.clear()
            self._memory.update(read_json(self.memory_file))
        return self._memory.get(key)

    def remember(self, key: str, value: object) -> None:
        """Keep a JSON value on disk. It is never sent."""
        with self.exclusively():
            self.recall(key)
            self._memory[key] = value
            if self.memory_file:
                write_json(self.memory_file, self._memory)

    def account(self) -> Any:
        """The privacy account last booked, or None."""
        return self.recall(_PRIVACY)

    def book(self, account: Mapping[str, object]) -> None:
        """Replace it. Read and book within one `exclusively()`."""
        self.remember(_PRIVACY, account)

    def detached(self) -> "Client":
        """A copy that stores nothing."""
        self.recall(_PRIVACY)
        twin = replace(self, memory_file=None)
        twin._memory.update(copy.deepcopy(self._memory))
        return twin

    def exclusively(self) -> AbstractContextManager[object]:
        """Lock the memory for one block.

        Blocks may be nested.
        """
        if self.memory_file is None:
            return nullcontext()
        self.memory_file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        return FileLock(f"{self.memory_file.resolve()}.lock", mode=0o600, is_singleton=True)


class Defense(Options):
    """Changes what a client trains on, how it trains or what it sends. Fields are its options. A round builds
    it anew, and calls its hooks in this order.

    It is also a Flower mod.

    Attributes:
        strength: A `Strength`.
        configures_last: Whether `configure` must see the final settings.
        reports_epsilon: Whether it books a privacy account.
        keeps_guarantee: Whether its author vouches that it uses records only as the account allows. It is not
            inherited.
        file_options: The options that hold a path. In a config file, they are relative to that file.
        plain_training: What `configure` changes, as it is without the defense, for the control of another
            app's captures.
    """

    strength: ClassVar[Strength | None] = None
    configures_last: ClassVar[bool] = False
    reports_epsilon: ClassVar[bool] = False
    keeps_guarantee: ClassVar[bool] = False
    file_options: ClassVar[tuple[str, ...]] = ()
    plain_training: ClassVar[Mapping[str, object]] = {}

    def run_defaults(self, given: Mapping[str, object]) -> Mapping[str, object]:
        """Return config keys, such as `rounds` or `server`, that hold where the user's `given` lacks them.

        Only the shared `defenses` are asked, once, as the config is read.
        """
        return {}

    def check_run(self, config: Config) -> list[str]:
        """Raise `Refusal` if it cannot work under the run's settings, and return warnings about them."""
        return []

    def load_state_dict(self, state: Tensors) -> None:
        """Take back the last round's state, if there was one."""

    def configure(self, training: Training, client: Client) -> Training:
        """Return `training.replace(...)`, or raise `Refusal`. It must have no side effects.

        It is also called before the run, as a check.
        """
        return training

    def admit(self, weights: Tensors, agreed: Mapping[str, tuple[int, ...]]) -> None:
        """Raise `Refusal` to refuse the weights. `agreed` has their proper shapes."""

    def prepare_rewrite(self, model: "AgreedModel", generator: torch.Generator) -> None:
        """Load what `rewrite` needs, or raise `InputError`. It is also called before the run, as a check.

        The generator is the same for all of a client's records and rounds, so draw any key from it. The
        options are public. An attacker's copy of the defense gets another generator.
        """

    def rewrite(self, record: Record, generator: torch.Generator) -> Record:
        """Return the record to train on. Of a pair, it gets one text at a time.

        Each record has a generator of its own that is the same in every round, since fresh draws would let
        the server average the changes out.
        """
        return record

    def loss(self, loss: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return one record's loss, as a scalar.

        `logits` has a row for each of the record's `labels`: one for a class, and one a word for NER.
        """
        return loss

    def protect(self, update: Tensors, generator: torch.Generator) -> Tensors:
        """Return a changed gradient or weight difference. Leave `update` alone, and draw from `generator`."""
        return update

    def state_dict(self) -> Tensors:
        """Return tensors to keep for the next round, on the client."""
        return {}

    def allow_for(self, view: View) -> View | None:
        """Tell the attacker how to see through it. None labels scores non-adaptive."""
        return view if only_rewrites(self) else None

    def imitate_rewrite(self, record: Record, generator: torch.Generator) -> Record:
        """Return the attacker's best guess at what `rewrite` made of a candidate.

        Unless a defense with `rewrite` overrides this and `read_back`, scores are labelled non-adaptive.
        """
        return self.rewrite(record, generator)

    def read_back(self, text: str) -> str:
        """Return the attacker's best guess at the original of a recovered text, or of a single word."""
        return text

    def needs_marks(self) -> bool:
        """Whether `rewrite` goes by the marked spans. A client with none is warned, and a node refuses."""
        return False

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal | None:
        """Say what becomes of a small change of the update. With None, there is no lower bound."""
        return None

    def cautions(self) -> list[str]:
        """Return warnings for the results."""
        return []

    def __call__(
        self, message: "Message", context: "Context", call_next: Callable[["Message", "Context"], "Message"]
    ) -> "Message":
        # Imported here so that a defense's arithmetic runs where Flower is not installed.
        from fedsim.flower.mods import run_defense

        return run_defense(self, message, context, call_next)


class Tuning(Defense):
    """A `Defense` that chooses which tensors exist and train, for the whole federation.

    Attributes:
        undoable: Whether merging its adapters and unfreezing every tensor gives the untuned model. If not,
            the control keeps the tuning.
    """

    undoable: ClassVar[bool] = False

    def prepare(self, model: Model) -> None:
        """Change the new model in place. Tensors left with `requires_grad` train and travel."""
        raise NotImplementedError

    def as_stock(self, model: Model) -> Model | None:
        """Return the trained model as a stock `transformers` class with the same predictions, for `model/`.
        It may change `model`, and may leave adapters to be merged. With None, the default unless `undoable`,
        the model is saved as it is, and only `load_model` opens it.
        """
        return model if self.undoable else None

    def allow_for(self, view: View) -> View:
        # Attacks rebuild the tuned model and match only the tensors that were sent.
        return view

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal:
        return signal


class Masking(Defense):
    """A `Defense` that hides each update in the round's sum, for the whole federation. It acts last."""

    def settings(self, training: Training) -> MaskingSettings:
        """The `MaskingSettings` for the round's largest update."""
        raise NotImplementedError

    def allow_for(self, view: View) -> View:
        # Each client averages its own loss, so the sum weights records otherwise than one batch would.
        return view.replace(unknown_record_scales=True)

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal:
        return signal


def overrides(defense: object, hook: str) -> bool:
    return isinstance(defense, Defense) and getattr(type(defense), hook) is not getattr(Defense, hook)


def changes_training(defense: object) -> bool:
    return any(overrides(defense, hook) for hook in ("configure", "rewrite", "loss"))


def only_rewrites(defense: object) -> bool:
    return overrides(defense, "rewrite") and not any(
        overrides(defense, hook) for hook in ("configure", "loss", "protect")
    )


def escapes_attacks(defense: object) -> bool:
    """Attacks work out what a record does under the plain loss, and no `View` can tell them otherwise."""
    tells_how = overrides(defense, "imitate_rewrite") and overrides(defense, "read_back")
    return overrides(defense, "loss") or (overrides(defense, "rewrite") and not tells_how)


def hook_fault(defense: Defense) -> str | None:
    """A misspelt hook would send the bare update under the defense's name."""
    if overrides(defense, "__call__"):
        return "it has a `__call__` of its own, which a round never calls. Use the hooks, or a plain mod."
    if overrides(defense, "state_dict") != overrides(defense, "load_state_dict"):
        return "it has only one of `state_dict` and `load_state_dict`, so its state would be lost."
    if isinstance(defense, Tuning | Masking):
        return None
    if hasattr(defense, "prepare"):
        return "it has `prepare`, which is called only on subclasses of fedsim.Tuning."
    if not (changes_training(defense) or overrides(defense, "protect") or overrides(defense, "admit")):
        return (
            "it has none of `protect`, `configure`, `rewrite`, `loss` and `admit`, so it would do nothing."
            " Check their spelling."
        )
    return None
