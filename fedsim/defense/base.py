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
from fedsim.defense.signal import Signal
from fedsim.defense.view import View
from fedsim.models import Model
from fedsim.store.plans import MaskingSettings
from fedsim.training.settings import Training

if TYPE_CHECKING:
    from flwr.app import Context, Message

    from fedsim.defense.agreed import AgreedModel

# The key under which a defense that reports an epsilon remembers its account.
PRIVACY = "privacy"


class Strength(NamedTuple):
    """The option that sets how hard a defense acts, and the range that is worth sweeping."""

    option: str
    weakest: float
    strongest: float


@dataclass(frozen=True)
class Client:
    """The client that a defense is running on, and its memory between rounds."""

    name: str
    records: int
    round: int = 1
    rounds: int = 1
    # Without a file, the memory lasts as long as this object.
    memory_file: Path | None = None
    # The model that the federation agreed on.
    model: "AgreedModel | None" = None
    _memory: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def recall(self, key: str) -> Any:
        """What `remember` stored under `key` in any round or process, or None."""
        if self.memory_file and self.memory_file.exists():
            self._memory.update(read_json(self.memory_file))
        return self._memory.get(key)

    def remember(self, key: str, value: Any) -> None:
        """Keep a JSON value. It is on disk when this returns, and never sent."""
        with self.exclusively():
            self.recall(key)
            self._memory[key] = value
            if self.memory_file:
                write_json(self.memory_file, self._memory)

    def detached(self) -> "Client":
        """A copy that starts with the same memory, and stores nothing."""
        self.recall(PRIVACY)
        twin = replace(self, memory_file=None)
        twin._memory.update(copy.deepcopy(self._memory))
        return twin

    def exclusively(self) -> AbstractContextManager[Any]:
        """Keep other processes from changing the memory for one block. Blocks may be nested."""
        if self.memory_file is None:
            return nullcontext()
        self.memory_file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        return FileLock(f"{self.memory_file.resolve()}.lock", mode=0o600, is_singleton=True)


class Defense(Options):
    """A Flower mod that changes how a client trains, what it sends, or both. Fields are its options."""

    strength: ClassVar[Strength | None] = None
    # For a defense that must see the final settings, such as one that counts steps.
    configures_last: ClassVar[bool] = False
    # For a defense that remembers a differential privacy account under "privacy".
    reports_epsilon: ClassVar[bool] = False
    # The options that name data files. In a config file, they are relative to that file.
    file_options: ClassVar[tuple[str, ...]] = ()
    # The settings that `configure` changes, as they are without it. For the control of someone else's app.
    plain_training: ClassVar[Mapping[str, Any]] = {}

    def configure(self, training: Training, client: Client) -> Training:
        """Change how the client trains. Raise ValueError to refuse the settings.

        It is also called once before the run, as a check, so it must have no side effects.
        """
        return training

    def admit(self, weights: Tensors, agreed: Mapping[str, tuple[int, ...]]) -> None:
        """Raise ValueError to refuse the weights that were sent. `agreed` has their proper shapes."""

    def protect(self, update: Tensors, generator: torch.Generator) -> Tensors:
        """Return a changed gradient or weight difference, leaving `update` as it is."""
        return update

    def allow_for(self, view: View) -> View | None:
        """Tell the attacker how to see through this defense. None labels its scores non-adaptive."""
        return None

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal | None:
        """Say what becomes of a small change of the update. With None, a run reports no lower bound."""
        return None

    def cautions(self) -> list[str]:
        """What a reader of the results must know about these options."""
        return []

    def __call__(
        self, message: "Message", context: "Context", call_next: Callable[["Message", "Context"], "Message"]
    ) -> "Message":
        # Imported here so that a defense's arithmetic runs where Flower is not installed.
        from fedsim.flower.mods import run_defense

        return run_defense(self, message, context, call_next)


class Tuning(Defense):
    """A choice of which tensors exist and train. It holds for the server and every client."""

    # Whether merging its adapters and unfreezing every tensor gives the untuned model, for the control.
    undoable: ClassVar[bool] = False

    def prepare(self, model: Model) -> None:
        """Change the freshly built model in place. Tensors left with `requires_grad` train and travel."""
        raise NotImplementedError

    def allow_for(self, view: View) -> View:
        # Attacks rebuild the tuned model and match only the tensors that were sent.
        return view

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal:
        return signal


class Masking(Defense):
    """Hides each update in the round's sum. It holds for the server and every client, and acts last."""

    def settings(self, training: Training) -> MaskingSettings:
        raise NotImplementedError

    def allow_for(self, view: View) -> View:
        # Each client averages its own loss, so the sum weights records otherwise than one batch would.
        return view.replace(unknown_record_scales=True)

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal:
        return signal


def overrides(defense: object, hook: str) -> bool:
    return isinstance(defense, Defense) and getattr(type(defense), hook) is not getattr(Defense, hook)


def hook_fault(defense: Defense) -> str | None:
    """A misspelt hook would send the bare update under the defense's name."""
    if isinstance(defense, Tuning | Masking):
        return None
    if hasattr(defense, "prepare"):
        return "it has `prepare`, which is called only on subclasses of fedsim.Tuning."
    if not any(overrides(defense, hook) for hook in ("protect", "configure", "admit", "__call__")):
        return "it has neither `protect` nor `configure`, so it would do nothing. Check their spelling."
    return None


def configure_training(
    defenses: Sequence[tuple[str, object]], training: Training, client: Client
) -> Training:
    """Run the named defenses' `configure` hooks in their order."""
    hooked = [(name, defense) for name, defense in defenses if isinstance(defense, Defense)]
    for name, defense in sorted(hooked, key=lambda pair: pair[1].configures_last):
        try:
            training = defense.configure(training, client)
            if not isinstance(training, Training):
                raise TypeError("configure must return the Training, as in `return training.replace(...)`.")
        except Exception as error:
            raise DefenseError(name, error) from error
    return training


class DefenseError(RuntimeError):
    def __init__(self, name: str, cause: Exception) -> None:
        kind = "" if type(cause) is ValueError else f"{type(cause).__name__}: "
        super().__init__(f"the defense '{name}' stopped it: {kind}{cause}")
