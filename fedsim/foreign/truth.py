"""A Flower mod that records what a client of any app trains on, for scoring."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, Literal, cast

import torch
import transformers
from flwr.app import Context, Message

from fedsim.base.errors import InputError
from fedsim.data.encoding import IGNORED
from fedsim.data.tags import OUTSIDE, spans_from_tags
from fedsim.data.tasks import Task
from fedsim.foreign.marking import checked_rules, marked
from fedsim.models import Model, ModelConfig, Tokenizer
from fedsim.models.building import task_of
from fedsim.models.hub import load_tokenizer
from fedsim.store.folder import RunFolder
from fedsim.store.truth import Holdings, Participation, Seen, TrueRecord, Truth

OUT_KEY = "audit-folder"
_NAME_KEYS = ("name", "client-name", "client_name", "client")
_MOST_SEEN = 1024
# Of records that a client ran and did not train on, so many are kept to compare with.
_MOST_UNUSED = 2000
Rounds = Literal["first", "all"] | Collection[int]


def node_name(node_id: int | str) -> str:
    return f"node-{node_id}"


def check_rounds(rounds: object) -> None:
    listed = rounds if isinstance(rounds, Collection) else ()
    is_list = listed and all(type(number) is int and number > 0 for number in listed)
    if not is_list and not (isinstance(rounds, str) and rounds in ("first", "all")):
        raise InputError(
            f"`rounds` takes a list of the rounds to capture, such as [1], 'first' or 'all', and got"
            f" {rounds!r}."
        )


def is_captured(rounds: Rounds, round_number: int, is_first: bool) -> bool:
    return (rounds == "all" or is_first) if isinstance(rounds, str) else round_number in rounds


class RecordTruth:
    """A Flower mod that writes what [any app's client](own-training.md#your-flower-app) trains on to
    `truth/`.

    It watches the batches that a transformers model is given, and counts a record as trained on once a
    backward pass has brought it a gradient. Messages pass through unchanged.

    Args:
        out, rounds: As for `audit`. `out` defaults to the run config's `audit-folder`.
        name: A text, or a function of Flower's context. By default the node config's `name` or `client-name`,
            or else `node-<id>`, which files always use.
        sensitive: `patterns` and `regex`, as for a data source.
        tokenizer: To decode for `sensitive`, if the model's name does not lead to it.
    """

    def __init__(
        self,
        out: str | Path | None = None,
        rounds: Rounds = "first",
        *,
        name: str | Callable[[Context], str] | None = None,
        sensitive: Mapping[str, object] | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        check_rounds(rounds)
        self.out, self.rounds, self.name, self.tokenizer = out, rounds, name, tokenizer
        self.sensitive = checked_rules(sensitive) if sensitive else None

    def __call__(
        self, message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        if not (out := self.out or context.run_config.get(OUT_KEY)):
            raise ValueError(f"RecordTruth needs a folder. Pass `out`, or set {OUT_KEY} in the run config.")
        round_number, watcher = _round_of(message), _Watcher()
        with torch.nn.modules.module.register_module_forward_hook(watcher.note, with_kwargs=True):
            reply = call_next(message, context)
        folder, name = RunFolder(Path(str(out)).absolute()), node_name(context.node_id)
        trained = [each.trained() for each in watcher.passes if each.reached]
        if trained and message.metadata.message_type.startswith("train"):
            if round_number is None:
                raise ValueError(
                    "RecordTruth finds no round in the message: neither `server-round` nor a group id."
                )
            if self.sensitive:
                tokenizer = self.tokenizer or load_tokenizer(watcher.model_name)
                trained = [marked(batch, self.sensitive, tokenizer) for batch in trained]
            is_first = not any(folder.participation(name, each).exists() for each in range(1, round_number))
            steps = [[(_id_of(record), "") for record in batch] for batch in trained]
            Participation(steps=steps).save(folder.participation(name, round_number))
            if is_captured(self.rounds, round_number, is_first):
                truth = Truth(batches=trained, chance_batches=[], client_name=self._client_name(context))
                truth.save(folder.truth(name, round_number))
        _note_seen(folder.seen(name), watcher.passes)
        _note_holdings(
            folder.holdings(name), [record for batch in trained for record in batch], watcher.passes
        )
        return reply

    def _client_name(self, context: Context) -> str | None:
        given = self.name(context) if callable(self.name) else self.name
        stated = (given, *map(context.node_config.get, _NAME_KEYS))
        return next((str(each) for each in stated if each not in (None, "")), None)


def _note_seen(file: Path, passes: Sequence["_Pass"]) -> None:
    """Training may fill only half the room, so that after a whole epoch some unused records are there too."""
    seen = Seen.load(file) if file.exists() else Seen(records=[])
    labels = dict(zip_longest(map(tuple, seen.records), seen.labels, fillvalue=()))
    for forward_pass in passes:
        room = _MOST_SEEN // 2 if forward_pass.reached else _MOST_SEEN
        for record in forward_pass.records() if len(labels) < room else ():
            labels[tuple(record.ids)] = record.own_labels or labels.get(tuple(record.ids), ())
    if passes:
        Seen(records=list(map(list, labels)), labels=list(map(list, labels.values()))).save(file)


def _id_of(record: TrueRecord) -> str:
    return hashlib.sha256(repr(record.ids).encode()).hexdigest()[:16]


def _note_holdings(file: Path, trained: Sequence[TrueRecord], passes: Sequence["_Pass"]) -> None:
    """Every record that was trained on, and the first of those that were only run."""
    held = {record.id: record for record in Holdings.load(file).records} if file.exists() else {}
    count = len(held)
    run = (record for each in passes if not each.reached for record in each.records())
    for record in (*trained, *islice(run, _MOST_UNUSED)):
        # Masks belong to one step.
        own = {"id": _id_of(record), "labels": record.own_labels, "given": None}
        held.setdefault(_id_of(record), record.model_copy(update=own))
    if len(held) > count:
        Holdings(records=list(held.values())).save(file)


def _round_of(message: Message) -> int | None:
    stated = (record.get("server-round") for record in message.content.config_records.values())
    # Legacy strategies number a round's messages by their group.
    number = str(next(filter(None, stated), message.metadata.group_id))
    return int(number) if number.isdecimal() else None


@dataclass
class _Pass:
    ids: torch.Tensor
    mask: torch.Tensor
    tags: dict[int, str]
    labels: torch.Tensor | None = None
    # The task of the model around the encoder, if it is one of transformers' own.
    task: Task | None = None
    # The rows that a backward pass brought a gradient.
    reached: set[int] = field(default_factory=set)

    def watch(self, output: object) -> bool:
        """False if no backward pass can come through `output`."""
        outputs = [
            tensor
            for tensor in _tensors(output)
            if tensor.requires_grad and tensor.shape[:1] == self.ids.shape[:1]
        ]
        for tensor in outputs:
            tensor.register_hook(self._reach)
        return bool(outputs)

    def _reach(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.reached.update(gradient.reshape(len(gradient), -1).any(1).nonzero()[:, 0].tolist())

    def trained(self) -> list[TrueRecord]:
        return [self._record(row) for row in sorted(self.reached)]

    def records(self) -> list[TrueRecord]:
        return [self._record(row) for row in range(len(self.ids))]

    def _record(self, row: int) -> TrueRecord:
        mask = self.mask[row]
        ids = self.ids[row][mask]
        row_labels = ids[:0] if self.labels is None else self.labels[row].reshape(-1)
        if len(row_labels) < 2 or (self.task and not self.task.per_token):
            return TrueRecord.bare(ids.tolist(), row_labels.tolist())
        labels = row_labels[mask]
        if self.task and self.task.is_self_supervised:
            unmasked = labels.where(labels != IGNORED, ids).tolist()
            return TrueRecord(text="", ids=unmasked, labels=labels.tolist(), spans=[], given=ids.tolist())
        return TrueRecord(
            text="", ids=ids.tolist(), labels=labels.tolist(), spans=self._spans(labels.tolist())
        )

    def _spans(self, labels: list[int]) -> list[tuple[int, int, str]]:
        """An entity runs on over the unlabelled pieces of its last word. Nameless labels mark nothing."""
        if OUTSIDE not in self.tags.values():
            return []
        places = [place for place, label in enumerate(labels) if label != IGNORED]
        ends = [*places[1:], len(labels) - 1]
        spans = spans_from_tags([self.tags[labels[place]] for place in places])
        return [(places[start], max(ends[end - 1], places[end - 1] + 1), kind) for start, end, kind in spans]


def _tensors(output: object) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(part)


class _Watcher:
    def __init__(self) -> None:
        self.passes: list[_Pass] = []
        self.model_name = ""
        self._thread = threading.get_ident()
        # The encoder's latest pass, if it was given token ids.
        self._current: _Pass | None = None
        # Behind a frozen encoder, a backward pass goes no further than the first layer that trains.
        self._awaits_trained_layer = False

    def note(
        self,
        module: torch.nn.Module,
        arguments: tuple[torch.Tensor, ...],
        options: dict[str, Any],
        output: object,
    ) -> None:
        """The encoder shows the tokens. The model around it, which returns later, shows the labels."""
        if threading.get_ident() != self._thread:
            return
        is_model = isinstance(module, transformers.PreTrainedModel)
        if is_model and module.base_model is module:
            ids = options.get("input_ids", arguments[0] if arguments else None)
            self._begin(cast(Model, module).config, ids, options.get("attention_mask"))
        if not (last := self._current):
            return
        if (is_model or self._awaits_trained_layer) and last.watch(output):
            self._awaits_trained_layer = False
        labels = options.get("labels")
        if not isinstance(labels, torch.Tensor):
            return
        if is_model:
            with contextlib.suppress(InputError):
                last.task = task_of(cast(Model, module))
        if last.task and last.task.learns_from == "labels":
            # Smoothed labels are no record's own.
            last.labels = labels.long().cpu() if torch.equal(labels, labels.round()) else None
        elif labels.shape in (last.ids.shape, last.ids.shape[:1]):
            last.labels = None if labels.is_floating_point() else labels.cpu().clone()

    def _begin(self, config: ModelConfig, ids: torch.Tensor | None, given: torch.Tensor | None) -> None:
        self._current, self._awaits_trained_layer = None, torch.is_grad_enabled()
        if ids is not None:
            mask = ids != config.pad_token_id if given is None else given.bool()
            self.model_name = config.name_or_path
            self._current = _Pass(ids.cpu().clone(), mask.cpu(), config.id2label)
            self.passes.append(self._current)
