"""All that an attack is given: what the server saw, and nothing else."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
import transformers

from fedsim.attack.adaptation import adaptive_view, plain_view
from fedsim.attack.unused_rows import unused_rows
from fedsim.base.errors import InputError
from fedsim.base.plugins import names_code, short_name
from fedsim.base.tensors import Tensors, total_norm
from fedsim.config.schema import PluginEntry
from fedsim.data.records import Language
from fedsim.data.tasks import TaskName, find_task
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.loading import load_defense
from fedsim.defense.view import View
from fedsim.models import Model, Tokenizer, tied_copies
from fedsim.models.building import blank_model, fit_head
from fedsim.models.hub import load_model_config, load_tokenizer, refuse_damaged
from fedsim.models.names import is_adapter_tensor
from fedsim.store import captures
from fedsim.store.captures import Capture
from fedsim.store.rows import DROWNING_SHARE
from fedsim.training.local import is_frozen
from fedsim.training.settings import ADAMW_WEIGHT_DECAY, Training


@dataclass(frozen=True)
class Candidate:
    """A record that may or may not have been trained on."""

    # With special tokens.
    ids: list[int]
    # As the loss takes them. None where they are not known.
    labels: list[int] | None = None
    # In a lineup: the range of `ids` that holds the value on trial.
    span: tuple[int, int] | None = None
    # In place of `labels`, where a file's names are not the model's: its class, all its labels, or a tag or
    # None for each id.
    label_names: list[str | None] | None = None


class CaptureFolder:
    """A run's captures/, opened for attack.

    A capture may name a defense by its file. That file is run only with `load_code`, since captures may
    come from someone else.
    """

    def __init__(self, path: Path, load_code: bool = False) -> None:
        self.path, self.load_code = path, load_code
        self.files = captures.list_captures(path)
        self.plan = AgreedModel.load(path / captures.MODEL_FOLDER / captures.MODEL_PLAN)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        folder = (self.path / captures.MODEL_FOLDER).absolute()
        # Without its settings, transformers would fall back on those of another tokenizer.
        refuse_damaged(folder / "tokenizer_config.json")
        return load_tokenizer(str(folder))

    @cached_property
    def _captures(self) -> dict[Path, Capture]:
        return {file: captures.load_capture(file, self.plan.run_id) for file in self.files}

    def observations(self, adaptive: bool = True) -> list["Observation"]:
        found = [Observation(self, file, capture, adaptive) for file, capture in self._captures.items()]
        return sorted(found, key=lambda observation: (observation.round, observation.client))

    def may_load(self, entry: PluginEntry) -> bool:
        return self.load_code or not names_code(entry.name)

    def load(self, entry: PluginEntry) -> object:
        try:
            return load_defense(entry) if self.may_load(entry) else None
        except InputError:
            # Not installed here, so the scores are labelled non-adaptive.
            return None

    @cached_property
    def unknown_defenses(self) -> list[str]:
        """Those that ran, but cannot be loaded here."""
        entries = {entry.name: entry for each in self.observations() for entry in each.defenses}
        return sorted(name for name, entry in entries.items() if self.load(entry) is None)


@dataclass(eq=False)
class Observation:
    """One reply as it arrived, with the weights that it answers and the public settings."""

    _folder: CaptureFolder
    _file: Path
    _capture: Capture
    _adaptive: bool = True
    # Granted by name in the attack's `knowledge`, in the order of the batch. Lengths count special tokens.
    labels: list[list[int]] | None = None
    lengths: list[int] | None = None
    # For a MembershipAttack. The records of a lineup differ in one span, and one of them was trained on.
    candidates: Sequence[Candidate] = ()
    reference: Sequence[Candidate] = ()
    lineups: Sequence[Sequence[Candidate]] = ()
    _allowed_for: list[str] = field(default_factory=list)
    # How much of the update's energy the defenses' declared noise accounts for.
    _noise_share: float = 0.0

    @property
    def client(self) -> str:
        return self._capture.client

    @property
    def contributors(self) -> Sequence[str]:
        return self._capture.contributors

    @property
    def round(self) -> int:
        return self._capture.round

    @property
    def training(self) -> Training:
        return self._capture.training

    @property
    def defenses(self) -> Sequence[PluginEntry]:
        return self._capture.defenses

    @property
    def task(self) -> TaskName:
        return self._folder.plan.task

    @property
    def language(self) -> Language:
        return self._folder.plan.language

    @property
    def tokenizer(self) -> Tokenizer:
        return self._folder.tokenizer

    @property
    def records(self) -> int:
        """How many records went into the update: nominally, unless granted knowledge tells."""
        granted = self.labels if self.lengths is None else self.lengths
        nominal = self.training.batch_size * self.training.steps * len(self.contributors)
        return (self._capture.records or nominal) if granted is None else len(granted)

    @property
    def weights_id(self) -> str:
        """Equal for the observations of a run that answer the same weights."""
        return self._capture.weights

    @property
    def tampered(self) -> bool:
        return self._capture.tampered

    def weights(self) -> Tensors:
        """The trained tensors as the server sent them."""
        stored = captures.read_sound(self._folder.path / captures.WEIGHTS_FOLDER / self._capture.weights)
        return {name: stored[name].float() for name in self._capture.tensors}

    def reply(self) -> Tensors:
        """The gradients or weights as they arrived, after every mod."""
        stored = captures.read_reply(self._file)
        if missing := set(self._capture.tensors) - set(stored):
            raise InputError(
                f"{captures.reply_file(self._file)} lacks {min(missing)}: it is not this capture's."
            )
        return {name: stored[name] for name in self._capture.tensors}

    def update(self) -> Tensors:
        """The gradients, or the weights less those that were sent."""
        update = {name: tensor.float() for name, tensor in self.reply().items()}
        if self.training.upload == "gradients":
            return update
        return {name: update[name] - sent for name, sent in self.weights().items()}

    def model(self) -> Model:
        """A new copy of the model that was sent, in eval mode. Trained tensors have `requires_grad`."""
        folder, plan = self._folder.path / captures.MODEL_FOLDER, self._folder.plan
        if barred := [entry.name for entry in plan.tunings if not self._folder.may_load(entry)]:
            raise InputError(
                f"The model was built by {barred[0]}. If you trust it, pass --load-defense-code."
            )
        config, weights = self.model_config, self.weights()
        frozen = captures.read_sound(folder / captures.FROZEN_TENSORS)
        with _blaming(folder / "config.json"):
            model = blank_model(config, self.task)
        plan.tune(model)
        fit_head(model, weights)
        with _blaming(folder / "config.json"):
            stored = {**frozen, **weights}
            model.load_state_dict(stored | {copy: stored[own] for copy, own in tied_copies(model).items()})
        for name, tensor in model.named_parameters():
            tensor.requires_grad_(name in self._capture.tensors and not is_frozen(name, self.training))
        return model.eval()

    def view(self) -> View:
        """The update as a mean gradient, with the defenses allowed for if the attack adapts."""
        received = View(self.update(), self.training, model=self._folder.plan)
        self._clear_unused_rows(received)
        if not self._adaptive:
            return plain_view(received, self._decay())
        defenses = [(short_name(entry.name), self._folder.load(entry)) for entry in self.defenses]
        view, self._allowed_for = adaptive_view(
            received.with_noise(self._capture.rounding), defenses, self._decay(), self._capture.shares
        )
        noise = sum(view.noise.get(name, 0) ** 2 * tensor.numel() for name, tensor in view.update.items())
        energy = total_norm(view.update) ** 2
        if (clipped_to := self.training.published.get("max_grad_norm")) and not self._capture.declared:
            # Adam hides the update's size, but clipped gradients have a known one and are nearly orthogonal.
            energy = noise + (clipped_to * view.rescaled_by) ** 2 / self.records
        self._noise_share = min(1.0, noise / energy) if energy else 1.0
        return view

    def _clear_unused_rows(self, received: View) -> None:
        """For weights whose decay cannot be replayed: rounded ones, or those of someone else's optimizer."""
        capture, family = self._capture, received.family
        inexact = capture.half_precision or (capture.declared and not self.defenses)
        if inexact and self.training.upload == "weights":
            sent, reply = self.weights(), self.reply()
            for name in filter(family.is_embedding_table, sent):
                # A masked-LM head gives every word's row a gradient.
                if name != family.word_table or not find_task(self.task).is_self_supervised:
                    received.update[name][unused_rows(sent[name], reply[name])] = 0

    def _weaknesses(self) -> list[str]:
        """What hinders every attack, and no defense accounts for."""
        # Something that nobody declared may be what stops the attacks.
        unconfirmed = self._capture.declared and self.defenses and self._noise_share <= 0.5
        # The control trains every weight, so its success says nothing of a test's power on adapters.
        has_adapters = any(map(is_adapter_tensor, self._capture.tensors))
        bare_adapters = bool(self.candidates) and has_adapters and self._noise_share < DROWNING_SHARE
        return [
            *["weights that were rounded to half precision"] * self._capture.half_precision,
            *["defenses that the update does not confirm"] * bool(unconfirmed),
            *["adapters that no noise hides"] * bare_adapters,
        ]

    @property
    def model_config(self) -> transformers.PretrainedConfig:
        return load_model_config(str((self._folder.path / captures.MODEL_FOLDER).absolute()))

    def _decay(self) -> Tensors:
        """AdamW's share of a weight difference, replayed step by step so that it cancels to the bit."""
        training = self.training
        if training.upload != "weights" or training.optimizer != "adamw":
            return {}
        decay = {}
        for name, sent in self.weights().items():
            decayed = sent.clone()
            for _ in range(training.steps):
                decayed.mul_(1 - training.lr * ADAMW_WEIGHT_DECAY)
            decay[name] = torch.sub(decayed, sent, out=decayed)
        return decay


@contextmanager
def _blaming(config_file: Path) -> Iterator[None]:
    """Or the attack that asked for the model would be the one to have failed."""
    try:
        yield
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{config_file} does not describe the captured model: {cause}") from error
