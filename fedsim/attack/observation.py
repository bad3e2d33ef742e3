"""All that an attack is given: what its observer saw, and nothing else."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fedsim.attack.adaptation import adaptive_view, plain_view
from fedsim.attack.observer import Change, Observer, Server
from fedsim.attack.released import noise_share, noise_share_under_adam, with_measured_noise
from fedsim.attack.unused_rows import unused_rows
from fedsim.base.errors import InputError
from fedsim.base.plugins import names_code, short_name
from fedsim.base.tensors import Tensors, total_norm
from fedsim.config.schema import PluginEntry
from fedsim.data.encoding import encode
from fedsim.data.records import Language, Record
from fedsim.data.tags import OUTSIDE
from fedsim.data.tasks import Task, TaskName
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.base import Tuning
from fedsim.defense.loading import load_defense
from fedsim.defense.view import View
from fedsim.models import Model, ModelConfig, Tokenizer, tied_copies
from fedsim.models.building import blank_model, fit_head
from fedsim.models.families import family_of
from fedsim.models.hub import load_model_config, load_tokenizer, refuse_damaged
from fedsim.models.text import as_text
from fedsim.store import captures
from fedsim.store.attack_result import RELEASED
from fedsim.store.captures import Capture
from fedsim.training.settings import Training


@dataclass(frozen=True)
class Candidate:
    """A record that may have been trained on.

    Args:
        ids: With special tokens.
        labels: As the loss takes them, if known.
        span: In a lineup, the range of `ids` on trial.
        label_names: Where a file's names are not the model's: its class, its labels, or each id's tag.
    """

    ids: list[int]
    labels: list[int] | None = None
    span: tuple[int, int] | None = None
    label_names: list[str | None] | None = None


class Prompt(NamedTuple):
    """The start of a record, up to one of its identifiers.

    Args:
        ids: With any special tokens before it.
        new_tokens: How many to add. It is the same for all prompts.
    """

    ids: list[int]
    new_tokens: int


class Allowance(NamedTuple):
    """How a view of the update allowed for the defenses."""

    defenses: Sequence[str] = ()
    # How much of the update's energy their declared noise accounts for.
    noise_share: float = 0.0


class CaptureFolder:
    """A run's captures/, opened for attack.

    A capture may name a defense by its file. That file is run only with `load_code`, since captures may
    come from someone else.
    """

    def __init__(self, path: Path, load_code: bool = False, observer: Observer | None = None) -> None:
        self.path, self.load_code, self.observer = path, load_code, observer or Server()
        captures.list_captures(path)
        self.plan = AgreedModel.load(path / captures.MODEL_FOLDER / captures.MODEL_PLAN)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        folder = (self.path / captures.MODEL_FOLDER).absolute()
        # Without its settings, transformers would fall back on those of another tokenizer.
        refuse_damaged(folder / "tokenizer_config.json")
        return self.plan.for_the_task(load_tokenizer(str(folder)))

    @cached_property
    def _changes(self) -> list[Change]:
        return self.observer.changes(self.path, self.plan.run_id)

    def observations(self, adaptive: bool = True) -> list["Observation"]:
        found = [Observation(self, change, adaptive) for change in self._changes]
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
        """The defenses that ran, but cannot be loaded here."""
        entries = {entry.name: entry for observation in self.observations() for entry in observation.defenses}
        return sorted(name for name, entry in entries.items() if self.load(entry) is None)


@dataclass(frozen=True, eq=False)
class Observation:
    """One update as its observer saw it, read-only. It has the public settings `training`, `defenses`, `task`
    (a name), `objective` (its `Task`), `classes`, `language`, `client`, `contributors`, `round`,
    `model_config` and `tokenizer`.

    Attributes:
        labels, lengths: The true ones, in the batch's order. None unless granted in `knowledge`.
        candidates, reference: Records to score for membership, and others that were not trained on. Where
            a defense rewrites records, these and the lineups have been through its `imitate_rewrite`.
        lineups: Lists of records that differ in one span. One of each was trained on.
        prompts: For an `ExtractionAttack`.
    """

    _folder: CaptureFolder
    _change: Change
    _adaptive: bool = True
    labels: Sequence[list[int]] | None = None
    # With special tokens.
    lengths: Sequence[int] | None = None
    candidates: Sequence[Candidate] = ()
    reference: Sequence[Candidate] = ()
    lineups: Sequence[Sequence[Candidate]] = ()
    prompts: Sequence[Prompt] = ()
    _inexact_candidates: bool = False
    # The pipeline labels an attack that never asks for the view as non-adaptive.
    _on_view: Callable[[Allowance], None] = lambda allowance: None

    @property
    def _capture(self) -> Capture:
        return self._change.capture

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
    def rounds(self) -> Sequence[int]:
        """Where it is the mean update of a stretch of rounds, those rounds. Otherwise empty."""
        return self._capture.rounds

    @property
    def observer(self) -> str:
        """`server`, `client` or `released`."""
        return self._folder.observer.name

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
    def objective(self) -> Task:
        return self._folder.plan.objective

    @property
    def classes(self) -> Sequence[str]:
        return self._folder.plan.labels

    @property
    def language(self) -> Language:
        return self._folder.plan.language

    @property
    def pairs(self) -> bool:
        """Whether records may be pairs of texts."""
        return self._folder.plan.pairs

    @property
    def long_text(self) -> str | None:
        """`windows` where the clients cut long records into several."""
        return self._folder.plan.long_text

    @property
    def tokenizer(self) -> Tokenizer:
        return self._folder.tokenizer

    @property
    def records(self) -> int:
        """How many it holds: nominally, unless granted knowledge tells."""
        granted = self.labels if self.lengths is None else self.lengths
        nominal = self.training.batch_size * self.training.steps * len(self.contributors)
        return (self._capture.records or nominal) if granted is None else len(granted)

    @property
    def weights_id(self) -> str:
        """Equal where the weights sent are."""
        return self._capture.weights

    @property
    def tampered(self) -> bool:
        return self._capture.tampered

    def decode(self, ids: Sequence[int]) -> str:
        """The text, as it is scored."""
        return as_text(ids, self.tokenizer)

    def untagged(self, text: str, max_length: int) -> Candidate:
        """A `Candidate` with class 0 wherever a tag belongs."""
        (encoded,) = encode(
            [Record(text)], self.tokenizer, task=self.task, labels=[OUTSIDE], max_length=max_length
        )
        return Candidate(encoded.ids, encoded.labels)

    def holding(self, records: int) -> "Observation":
        """A copy taken to hold this many records."""
        capture = self._capture.model_copy(update={"records": records})
        return replace(self, _change=replace(self._change, capture=capture))

    def weights(self) -> Tensors:
        """The trained tensors as sent."""
        return self._change.before()

    def reply(self) -> Tensors:
        """What arrived, after every mod."""
        return self._change.after()

    def update(self) -> Tensors:
        """The raw gradient or weight difference."""
        update = {name: tensor.float() for name, tensor in self.reply().items()}
        if self.training.upload == "gradients":
            return update
        return {name: update[name] - sent for name, sent in self.weights().items()}

    def model(self) -> Model:
        """A new copy of the model sent, in eval mode. Trained tensors have `requires_grad`."""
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
            model.load_state_dict(
                stored | {copy: stored[original] for copy, original in tied_copies(model).items()}
            )
        for name, tensor in model.named_parameters():
            tensor.requires_grad_(name in self._capture.tensors and not self.training.freezes(name))
        return model.eval()

    def view(self) -> View:
        """The update as a mean gradient, with the defenses allowed for. An attack that never calls it is
        labelled non-adaptive.
        """
        received = View(self.update(), self.training, model=self._folder.plan)
        self._clear_unused_rows(received)
        if not self._adaptive:
            return plain_view(received, self._decay())
        defenses = [(short_name(entry.name), self._folder.load(entry)) for entry in self.defenses]
        view, allowed_for = adaptive_view(
            received.with_noise(self._capture.rounding), defenses, self._decay(), self._capture.shares
        )
        if self.observer == RELEASED:
            # A released model names the tunings that it was built by.
            for tuning in map(self._folder.load, self._folder.plan.tunings):
                view = tuning.allow_for(view) if isinstance(tuning, Tuning) else view
            view, allowed_for = with_measured_noise(view), list(self._capture.uneven_defenses)
        noise = sum(view.noise.get(name, 0) ** 2 * tensor.numel() for name, tensor in view.update.items())
        energy = total_norm(view.update) ** 2
        if clipped_to := self.training.published.get("max_grad_norm"):
            # Adam hides the update's size, but clipped gradients have a known one and are nearly orthogonal.
            energy = noise + (clipped_to * view.rescaled_by) ** 2 / self.records
        share = min(1.0, noise / energy) if energy else 1.0
        if clipped_to and self._capture.declared:
            # Someone else's word counts only as far as the update bears it out.
            is_adam = self.training.upload == "weights" and self.training.optimizer != "sgd"
            share = min(share, (noise_share_under_adam if is_adam else noise_share)(view.update))
            view = view if share else view.replace(noise={})
        self._on_view(Allowance(allowed_for, share))
        return view.replace(inexact_candidates=self._inexact_candidates)

    def _clear_unused_rows(self, received: View) -> None:
        """For weights whose decay cannot be replayed: rounded ones, or those of someone else's optimizer."""
        capture, family = self._capture, received.family
        inexact = capture.half_precision or (capture.declared and not self.defenses)
        if inexact and self.training.upload == "weights":
            sent, reply = self.weights(), self.reply()
            for name in filter(family.is_embedding_table, sent):
                # A language model's head gives every word's row a gradient.
                if name != family.word_table or not self.objective.is_self_supervised:
                    received.update[name][unused_rows(sent[name], reply[name])] = 0

    @property
    def model_config(self) -> ModelConfig:
        config = load_model_config(str((self._folder.path / captures.MODEL_FOLDER).absolute()))
        plan = self._folder.plan
        family_of(config).set_segments(config, self.tokenizer if plan.pairs and plan.segment_ids else None)
        return config

    def _decay(self) -> Tensors:
        """Weight decay's share of a weight difference, replayed step by step to cancel to the bit."""
        training = self.training
        if training.upload != "weights" or not training.decay_rate:
            return {}
        if self.rounds or self._capture.without_decay:
            return {}
        weights = self.weights()
        return {name: training.decayed(name, sent).sub_(sent) for name, sent in weights.items()}


Wanted = Callable[[Observation], bool]


def everything(observation: Observation) -> bool:
    return True


@contextmanager
def _blaming(config_file: Path) -> Iterator[None]:
    """Report a damaged config as bad input, not as a crash of the attack that asked for the model."""
    try:
        yield
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{config_file} does not describe the captured model: {cause}") from error
