"""What a client really trained on. Only scoring and granted knowledge read it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import ConfigDict, Field

from fedsim.base.errors import InputError
from fedsim.base.files import read_json
from fedsim.base.options import Options
from fedsim.data.encoding import Encoded
from fedsim.data.records import Record, Splits
from fedsim.store.captures import MODEL_FOLDER, MODEL_PLAN
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Stored
from fedsim.training.evaluation import Tally
from fedsim.training.perplexity import LossTally
from fedsim.training.settings import Training

CHANCE_DRAWS = 5
# A single record can only be ranked among the others, so their number sets its smallest p-value.
# That also leaves reference text beside the 1,000 that a test of membership compares with.
_MOST_OTHERS = 2000
Item = TypeVar("Item")


def _is_none(value: object) -> bool:
    return value is None


class Identifier(Options):
    """A marked value, and the longest stretch of it that the defenses' rewriting left, if any."""

    type: str
    value: str
    left: str = ""
    is_whole: bool = False
    # The tokens of that stretch. Empty where `max_length` cut it off.
    ids: list[int] = Field(default_factory=list)


class TrueRecord(Options):
    """A record as the client has it."""

    text: str
    ids: list[int]
    labels: list[int]
    spans: list[tuple[int, int, str]]
    # Its place among the client's records. It tells a copy in the data from the same record in a later epoch.
    place: int | None = None
    # Where the model was given other tokens than `ids`, as under masks. `labels` then belong to these.
    given: list[int] | None = None
    # The `id` and `person` of its Record. Empty for someone else's app, and in formats 1 and 2.
    id: str = ""
    person: str = ""
    # The rest is there only where a defense rewrites records. This is `Record.to_json`, without the ids.
    source: dict[str, Any] | None = Field(None, exclude_if=_is_none)
    # For the records of a batch: what the model was trained on, and what that left of each marked span.
    rewritten: "TrueRecord | None" = Field(None, exclude_if=_is_none)
    identifiers: list[Identifier] | None = Field(None, exclude_if=_is_none)

    @classmethod
    def of(
        cls, record: Record, encoded: Encoded, place: int | None = None, given: Encoded | None = None
    ) -> "TrueRecord":
        """`given` is the record as its step saw it."""
        step = given or encoded
        step_ids = None if step == encoded else step.ids
        return cls(
            text=record.text,
            ids=encoded.ids,
            labels=step.labels,
            spans=encoded.spans,
            place=place,
            given=step_ids,
            id=record.id,
            person=record.person,
        )

    @classmethod
    def bare(cls, ids: list[int], labels: Sequence[int] = ()) -> "TrueRecord":
        return cls(text="", ids=ids, labels=list(labels), spans=[])

    def encoded(self) -> Encoded:
        """The record as the model was given it."""
        return Encoded(self.given or self.ids, self.labels, self.spans, self.id, self.person)

    @property
    def as_trained(self) -> "TrueRecord":
        return self.rewritten or self

    def unchanged(self) -> "TrueRecord":
        """As in a run where no defense rewrites it."""
        return self.model_copy(update={"source": None, "rewritten": None, "identifiers": None})

    @property
    def key(self) -> tuple[int | None, tuple[int, ...]]:
        """Equal for one record of a client in every step that used it."""
        return self.place, tuple(self.ids)

    @property
    def own_labels(self) -> list[int]:
        """The labels that belong to the record, and not to one step's masks."""
        return [] if self.given else self.labels


Someones = TypeVar("Someones", Record, TrueRecord)


class Truth(Stored):
    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)

    # One batch for each local step. Under Poisson sampling a batch may be empty.
    batches: list[list[TrueRecord]]
    # Several draws of as many other records of the same client, as token ids. They set the chance level.
    chance_batches: list[list[list[int]]] = Field(alias="decoys")
    # A fair sample of the client's records that are not in this update. A text may occur in both.
    others: list[TrueRecord] = Field(default_factory=list)
    run_id: str | None = None
    # What results call a client of someone else's app, which the server knows by a number.
    client_name: str | None = None
    # How the client would have trained without its defenses.
    undefended: Training | None = None

    @property
    def records(self) -> list[TrueRecord]:
        return [record for batch in self.batches for record in batch]

    def as_trained(self) -> "Truth":
        """The batches once the defenses have rewritten them, with nothing to compare them with."""
        batches = [[record.as_trained for record in batch] for batch in self.batches]
        return Truth(batches=batches, chance_batches=[])


class Participation(Stored):
    """Whose records a client trained on in one round. It is kept for every round, captured or not."""

    # For each local step, each record's id and person.
    steps: list[list[tuple[str, str]]]
    # Where a defense rewrites records: what it left of their marked spans.
    identifiers: list[Identifier] | None = Field(None, exclude_if=_is_none)

    @classmethod
    def of(cls, batches: Sequence[Sequence[Record]], identifiers: list[Identifier] | None) -> "Participation":
        steps = [[(record.id, record.person) for record in batch] for batch in batches]
        return cls(steps=steps, identifiers=identifiers)


class Holdings(Stored):
    """The records that a client may train on, and those that it keeps out. `Participation` names them."""

    records: list[TrueRecord]
    run_id: str | None = None


class Tallies(Stored):
    """How one round's model did on a client's held-out records, by label."""

    dev: Tally
    test: Tally


class LossTallies(Stored):
    """The same for a language model."""

    dev: LossTally
    test: LossTally


class Seen(Stored):
    """Records, as token ids, that a client of someone else's app has run. They set the chance level."""

    records: list[list[int]]
    labels: list[list[int]] = Field(default_factory=list)
    # How many tokens of each had a segment id other than 0, as the second text of a pair has.
    second_segments: list[int | None] = Field(default_factory=list)


def draw_others(
    splits: Splits, unused: list[Record], batches: Sequence[Sequence[int]], seed: int
) -> list[Record]:
    """`unused` are the records that the client keeps out of training."""
    used = {index for batch in batches for index in batch}
    others = [record for index, record in enumerate(splits.train) if index not in used]
    return _whole_people(others + unused, seed)


def _whole_people(records: Sequence[Someones], seed: int) -> list[Someones]:
    """A sample. With only some of their records, people would differ from those who were trained on."""
    people = defaultdict(list)
    for place, record in enumerate(records):
        people[record.person or place].append(record)
    groups = list(people.values())
    sample: list[Someones] = []
    for place in np.random.default_rng(seed).permutation(len(groups)).tolist():
        if len(sample) < _MOST_OTHERS:
            sample += groups[place]
    return sample


def draw_chance_batches(splits: Splits, batches: Sequence[Sequence[int]], seed: int) -> list[list[Record]]:
    """Other training records, and dev and test records where those run short."""
    used = {index for batch in batches for index in batch}
    count = sum(map(len, batches))
    others = [record for index, record in enumerate(splits.train) if index not in used]
    if len(others) < count:
        others += splits.dev + splits.test
    return _draws(others, count, seed)


def _draws(others: Sequence[Item], count: int, seed: int) -> list[list[Item]]:
    if not others or not count:
        return []
    rng = np.random.default_rng(seed)
    # A short pool is repeated: a smaller batch than the true one would understate chance.
    draws = (np.resize(rng.permutation(len(others)), count) for _ in range(CHANCE_DRAWS))
    return [[others[index] for index in draw.tolist()] for draw in draws]


def read_truths(folder: RunFolder, contributors: Sequence[str], round_number: int) -> list[Truth] | None:
    """Each contributor's truth, or None if any of it is missing."""
    files = [folder.truth(name, round_number) for name in contributors]
    if not all(file.exists() for file in files):
        return None
    parts = [Truth.load(file) for file in files]
    for file, part in zip(files, parts, strict=True):
        _require_same_run(folder, file, part.run_id)
    return [_with_others(part, folder.seen(name)) for name, part in zip(contributors, parts, strict=True)]


def _require_same_run(folder: RunFolder, file: Path, stated: str | None) -> None:
    plan = folder.captures / MODEL_FOLDER / MODEL_PLAN
    if stated and stated != (read_json(plan).get("run_id") if plan.exists() else None):
        raise InputError(f"{file} is from another run than the captures, so it cannot score them.")


def read_summed_truths(folder: RunFolder, rounds: Mapping[str, Sequence[int]]) -> list[Truth] | None:
    """For each client, its distinct records of these rounds as one batch. None if any of it is missing."""
    parts = [_summed_truth(folder, client, numbers) for client, numbers in rounds.items()]
    return [part for part in parts if part] if all(parts) else None


def _summed_truth(folder: RunFolder, client: str, rounds: Sequence[int]) -> Truth | None:
    file, steps = folder.holdings(client), [folder.participation(client, number) for number in rounds]
    if not file.exists() or not all(each.exists() for each in steps):
        return read_truth(folder, [client], rounds[0]) if len(rounds) == 1 else None
    holdings = Holdings.load(file)
    _require_same_run(folder, file, holdings.run_id)
    used = {record_id for each in steps for step in Participation.load(each).steps for record_id, _ in step}
    trained = [record for record in holdings.records if record.id in used]
    if len(trained) < len(used):
        raise InputError(f"{file} lacks records that {steps[0].parent} names. Copy all of truth/ again.")
    others = _whole_people([record for record in holdings.records if record.id not in used], seed=0)
    return Truth(batches=[trained], chance_batches=[], others=others)


def read_truth(folder: RunFolder, contributors: Sequence[str], round_number: int) -> Truth | None:
    parts = read_truths(folder, contributors, round_number)
    return joined(parts) if parts else None


def joined(parts: Sequence[Truth]) -> Truth:
    draws = zip(*(part.chance_batches for part in parts), strict=False)
    return Truth(
        batches=[batch for part in parts for batch in part.batches],
        chance_batches=[[ids for client_draw in draw for ids in client_draw] for draw in draws],
        others=[record for part in parts for record in part.others],
        undefended=parts[0].undefended,
    )


def _with_others(truth: Truth, seen_file: Path) -> Truth:
    """Someone else's app has only the records that it was seen to run. Format 1 has only chance batches."""
    if truth.others:
        return truth
    seen = Seen(records=[ids for draw in truth.chance_batches for ids in draw])
    if not truth.chance_batches and seen_file.exists():
        seen = Seen.load(seen_file)
    used = {tuple(record.ids) for record in truth.records}
    labels = dict(zip_longest(map(tuple, seen.records), seen.labels, fillvalue=()))
    others = [
        TrueRecord.bare(list(ids), record_labels) for ids, record_labels in labels.items() if ids not in used
    ]
    chance = truth.chance_batches or _draws([record.ids for record in others], len(truth.records), seed=0)
    return truth.model_copy(update={"others": others, "chance_batches": chance})
