"""A Flower mod that records what a client of any app trains on, for scoring."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Literal

from flwr.app import Context, Message

from fedsim.base.errors import InputError
from fedsim.foreign.marking import checked_rules, marked
from fedsim.foreign.watching import Outputs, Pass, Watcher
from fedsim.models import Tokenizer
from fedsim.models.hub import load_tokenizer
from fedsim.store.folder import RunFolder
from fedsim.store.truth import Holdings, Participation, Seen, TrueRecord, Truth

OUT_KEY = "audit-folder"
_NAME_KEYS = ("name", "client-name", "client_name", "client")
_MOST_SEEN = 1024
# Of records that a client ran and did not train on, so many are kept to compare with.
_MOST_UNUSED = 2000
_MISSED = (
    "RecordTruth cannot tell which records are behind the features that this client trained on, so the round"
    " has no truth. Run the encoder within the round, and give the head its outputs as they are."
)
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
        # By node, since a client may keep its cache from round to round.
        self._outputs: dict[int, Outputs] = defaultdict(Outputs)

    def __call__(
        self, message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        if not (out := self.out or context.run_config.get(OUT_KEY)):
            raise ValueError(f"RecordTruth needs a folder. Pass `out`, or set {OUT_KEY} in the run config.")
        round_number, watcher = _round_of(message), Watcher(self._outputs[context.node_id])
        with watcher.watching():
            reply = call_next(message, context)
        folder, name = RunFolder(Path(str(out)).absolute()), node_name(context.node_id)
        trained = [each.trained() for each in watcher.passes if each.reached]

        def mark(records: list[TrueRecord]) -> list[TrueRecord]:
            if not self.sensitive or not records:
                return records
            return marked(records, self.sensitive, self.tokenizer or load_tokenizer(watcher.model_name))

        if watcher.has_missed_records:
            # A truth that lacked some records would count them as unused.
            logging.getLogger("flwr").warning(_MISSED)
        elif trained and message.metadata.message_type.startswith("train"):
            if round_number is None:
                raise ValueError(
                    "RecordTruth finds no round in the message: neither `server-round` nor a group id."
                )
            trained = list(map(mark, trained))
            is_first = not any(folder.participation(name, each).exists() for each in range(1, round_number))
            steps = [[(_id_of(record), "") for record in batch] for batch in trained]
            Participation(steps=steps).save(folder.participation(name, round_number))
            if is_captured(self.rounds, round_number, is_first):
                truth = Truth(batches=trained, chance_batches=[], client_name=self._client_name(context))
                truth.save(folder.truth(name, round_number))
        _note_seen(folder.seen(name), watcher.passes)
        run = (record for each in watcher.passes if not each.reached for record in each.records())
        unused = mark(list(islice(run, _MOST_UNUSED)))
        _note_holdings(folder.holdings(name), [*(record for batch in trained for record in batch), *unused])
        return reply

    def _client_name(self, context: Context) -> str | None:
        given = self.name(context) if callable(self.name) else self.name
        stated = (given, *map(context.node_config.get, _NAME_KEYS))
        return next((str(each) for each in stated if each not in (None, "")), None)


def _note_seen(file: Path, passes: Sequence[Pass]) -> None:
    """Training may fill only half the room, so that after a whole epoch some unused records are there too."""
    seen = Seen.load(file) if file.exists() else Seen(records=[])
    labels = dict(zip_longest(map(tuple, seen.records), seen.labels, fillvalue=()))
    segments = dict(zip(labels, seen.second_segments, strict=False))
    for forward_pass in passes:
        room = _MOST_SEEN // 2 if forward_pass.reached else _MOST_SEEN
        for row, record in enumerate(forward_pass.records() if len(labels) < room else ()):
            ids = tuple(record.ids)
            labels[ids] = record.own_labels or labels.get(ids, ())
            if forward_pass.second_segments and (forward_pass.reached or ids not in segments):
                segments[ids] = forward_pass.second_segments[row]
    if passes:
        Seen(
            records=list(map(list, labels)),
            labels=list(map(list, labels.values())),
            second_segments=list(map(segments.get, labels)),
        ).save(file)


def _id_of(record: TrueRecord) -> str:
    return hashlib.sha256(repr(record.ids).encode()).hexdigest()[:16]


def _note_holdings(file: Path, records: Sequence[TrueRecord]) -> None:
    """Every record that was trained on, and the first of those that were only run."""
    held = {record.id: record for record in Holdings.load(file).records} if file.exists() else {}
    count = len(held)
    for record in records:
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
