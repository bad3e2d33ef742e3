"""From the config's entries to the clients of a federation."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from fedsim.base.errors import InputError
from fedsim.data.canaries import as_an_answer, make_canaries
from fedsim.data.corpus import Corpus, read_for
from fedsim.data.labels import NO_LABEL, ambiguous_label, look_alikes
from fedsim.data.notes import excerpt, listed
from fedsim.data.partition import partition, split_records, unique_name
from fedsim.data.records import Language, Record, Splits, with_ids
from fedsim.data.relabel import LabelMap, match_labels, relabel
from fedsim.data.source import DataSource
from fedsim.data.tags import tag_set
from fedsim.data.tasks import Task, find_task

# With a single class the loss is always zero, so the gradient would be too, and the client would look safe.
SPARE_CLASS = "(other)"
_UNLABELLED: Sequence[str | None] = (None,)
_BUILTIN_SHARES = (0.8, 0.1, 0.1)


@dataclass
class ClientData:
    name: str
    # The key of the config entry that it came from; one entry may give several clients.
    entry: str
    splits: Splits
    synthetic: bool
    # Records like the training ones that are never trained on, where dev and test are unlike them.
    spare: list[Record] = field(default_factory=list)

    @property
    def has_pairs(self) -> bool:
        return any(len(record.parts) == 2 for record in self.splits.train)

    def changed(self, change: Callable[[list[Record]], list[Record]]) -> "ClientData":
        return replace(self, splits=Splits(*map(change, self.splits)), spare=change(self.spare))


@dataclass
class Federation:
    clients: list[ClientData]
    # Class names, or IOB2 tags for NER, united over the clients.
    labels: list[str]
    warnings: list[str]


def load_clients(
    sources: Mapping[str, DataSource],
    *,
    task: str,
    language: Language,
    split: tuple[float, float, float],
    seed: int,
    labels: Sequence[str] | None = None,
    label_map: LabelMap | None = None,
) -> Federation:
    """With `labels`, the data must fit those. `label_map` renames the data's own first."""
    if not sources:
        raise InputError("There are no clients. Name at least one under `clients`.")
    if min(split) < 0 or split[0] <= 0:
        raise InputError(
            "`split` leaves nothing to train on. Give shares for train, dev and test, as in [8, 1, 1]."
        )
    objective, clients, warnings = find_task(task), [], []
    names = label_map or {}
    taken = {entry.casefold() for entry in sources}
    for entry, source in sources.items():
        corpus = read_for(objective, source, language)
        if objective.learns_from == "label":
            drop_classes(corpus, {label for label, target in names.items() if target is None})
        trains_on_sensitive = _check_targets(corpus, source, objective)
        # A generator for each entry, so that adding a client leaves the others' records where they were.
        rng = random.Random(f"{seed}:{entry}")
        for value, splits in _divide(corpus, source, objective, split, rng):
            classes = [
                label for record in splits.train for label in _labels_of(record, objective) or _UNLABELLED
            ]
            canaries = make_canaries(source.sensitive.canaries, language, classes, rng)
            if objective.is_causal:
                canaries = [as_an_answer(each, splits.train[0], language) for each in canaries]
            for canary in with_ids(canaries, "canary-"):
                splits.train.insert(rng.randint(0, len(splits.train)), canary)
            if trains_on_sensitive:
                splits = Splits(*([_sensitive_as_entities(record) for record in part] for part in splits))
            name = entry if value is None else unique_name(entry, value, taken)
            spare = corpus.spare if _keeps_own_splits(corpus, source, split) else []
            clients.append(ClientData(name, entry, splits, source.is_builtin, spare))
        warnings += corpus.notes.warnings
    if split[2] > 0 and (untested := [client.name for client in clients if not client.splits.test]):
        warnings.append(
            f"Too few people for a test split, so no part in the utility score: {listed(untested)}."
        )
    if objective.learns_from in ("label", "labels") and (
        message := ambiguous_label(_labels_in(clients, objective), [*names, *(labels or ())])
    ):
        raise InputError(message)
    if labels:
        names = match_labels(_labels_in(clients, objective), labels, objective, names)
        if by_number := sorted(
            f"{name} as {names[name]}" for name in names if name.isdecimal() and name != names[name]
        ):
            warnings.append(f"The data's numbered labels are read as the model's: {listed(by_number)}.")
    if names:
        clients = [
            each.changed(lambda part: [relabel(one, objective, names) for one in part]) for each in clients
        ]
    return Federation(clients, list(labels or _unite_labels(clients, objective, warnings)), warnings)


def drop_classes(corpus: Corpus, dropped: set[str | None]) -> None:
    # Parquet and `datasets` give -1 as no label.
    if not dropped.isdisjoint(NO_LABEL):
        dropped.add(None)
    wanted = [record.label not in dropped for record in corpus.records]
    if not any(wanted):
        raise corpus.notes.error("`label_map` leaves out all its records.")
    if not all(wanted):
        corpus.notes.warn(f"`label_map` leaves out {wanted.count(False):,} of its {len(wanted):,} records")
        corpus.keep(wanted)


def _check_targets(corpus: Corpus, source: DataSource, task: Task) -> bool:
    """Refuse a source that gives the task nothing to learn. True if NER must learn the sensitive spans."""
    if task.is_self_supervised:
        return False
    records, notes = corpus.records, corpus.notes
    has_labels = any(record.label is not None for record in records)
    has_entities = any(record.entities for record in records)
    if task.learns_from == "entities":
        if has_entities:
            return False
        if source.sensitive.canaries or any(record.sensitive for record in records):
            notes.warn("it has no entities, so NER is trained on what `sensitive` marks")
            return True
        other_way = "It has labels, so" if has_labels else "With `default_label: NAME`,"
        raise notes.error(
            f"it has no entities for `task: {task.name}`. Name their field with `entities`, or say what is "
            "sensitive, as in `sensitive: {patterns: [email, phone, id, date], canaries: 20}`. "
            f"{other_way} `task: classification` would work too."
        )
    if not has_labels:
        columns = corpus.fields["unused"]
        raise notes.error(
            f"it has no labels for `task: {task.name}`. "
            + (f"Set `label` to one of its columns ({listed(columns)}), or give" if columns else "Give")
            + " all its records one class with `default_label: NAME`. "
            + ("It has entities, so" if has_entities else "With `sensitive` patterns, columns or canaries,")
            + " `task: ner` would work too, and `task: mlm` needs no labels."
        )
    for index, record in enumerate(records):
        if record.label is None and task.learns_from == "label":
            raise notes.error(
                "the record has no label. Add one, or set `default_label`.", corpus.places[index]
            )
    return False


def _divide(
    corpus: Corpus, source: DataSource, task: Task, split: tuple[float, float, float], rng: random.Random
) -> Iterator[tuple[str | None, Splits]]:
    if source.partition:
        for value, records in partition(corpus, source.partition, task, rng).items():
            yield value, split_records(records, split, rng)
    elif corpus.split_sizes and _keeps_own_splits(corpus, source, split):
        remaining = iter(corpus.records)
        yield None, Splits(*(list(islice(remaining, size)) for size in corpus.split_sizes))
    else:
        yield None, split_records(corpus.records, split, rng)


def _keeps_own_splits(corpus: Corpus, source: DataSource, split: tuple[float, float, float]) -> bool:
    is_builtin_split = all(map(math.isclose, (share / sum(split) for share in split), _BUILTIN_SHARES))
    return bool(corpus.split_sizes) and is_builtin_split and not source.partition


def _sensitive_as_entities(record: Record) -> Record:
    return replace(record, entities=record.sensitive, sensitive=())


def _labels_in(clients: list[ClientData], task: Task) -> set[str]:
    records = [record for client in clients for part in client.splits for record in part]
    if task.learns_from == "entities":
        return {entity.type for record in records for entity in record.entities}
    return {label for record in records for label in _labels_of(record, task)}


def _labels_of(record: Record, task: Task) -> Sequence[str]:
    if task.learns_from == "labels":
        return record.all_labels
    return [] if record.label is None else [record.label]


def _unite_labels(clients: list[ClientData], task: Task, warnings: list[str]) -> list[str]:
    if task.is_self_supervised:
        return []
    kinds = _labels_in(clients, task)
    warnings += [
        f"The labels {listed(group)} differ only in case or form, and stay separate."
        for group in look_alikes(kinds)
    ]
    if task.learns_from == "entities":
        return tag_set(kinds)
    labels = sorted(kinds)
    if len(labels) == 1 and task.learns_from == "label":
        spare = SPARE_CLASS if labels != [SPARE_CLASS] else f"not {SPARE_CLASS}"
        warnings.append(
            f"Every record has the label {excerpt(labels[0])}. An empty class, '{spare}', was added so that "
            "training has a gradient. Leakage is measured as usual, but the utility score means nothing."
        )
        labels.append(spare)
    return labels
