"""Dividing records: one source among several clients, and one client's records into train, dev and test."""

import random
import re
from collections import Counter, defaultdict
from itertools import accumulate

from fedsim.data.corpus import Corpus
from fedsim.data.limits import MAX_CLIENTS
from fedsim.data.notes import excerpt
from fedsim.data.records import Record, Splits
from fedsim.data.source import Partition
from fedsim.data.tasks import Task


def partition(corpus: Corpus, rule: Partition, task: Task, rng: random.Random) -> dict[str, list[Record]]:
    """The parts, under the number or column value that tells them apart."""
    if rule.clients is None:
        return _by_column(corpus, rule.by or "")
    records = corpus.records
    if len(records) < rule.clients:
        raise corpus.notes.error(
            f"its {len(records)} records are too few for `partition` over {rule.clients} clients."
        )
    order = rng.sample(range(len(records)), len(records))
    if rule.alpha is None:
        parts = [order[first :: rule.clients] for first in range(rule.clients)]
    else:
        classes = defaultdict(list)
        for index in order:
            classes[_class_of(records[index], task)].append(index)
        parts = _with_label_skew(list(classes.values()), rule.clients, rule.alpha, rng)
    return {str(number): [records[index] for index in sorted(part)] for number, part in enumerate(parts, 1)}


def _by_column(corpus: Corpus, column: str) -> dict[str, list[Record]]:
    parts = defaultdict(list)
    for index, (group, record) in enumerate(zip(corpus.groups, corpus.records, strict=True)):
        if group is None:
            raise corpus.notes.error(
                f"{excerpt(column)} is empty, so the record has no client.", corpus.places[index]
            )
        parts[group].append(record)
    if len(parts) > MAX_CLIENTS:
        raise corpus.notes.error(
            f"{excerpt(column)} has {len(parts):,} values, over the limit of {MAX_CLIENTS:,} clients."
        )
    return dict(sorted(parts.items()))


def _class_of(record: Record, task: Task) -> str | None:
    if task.learns_from != "entities":
        return record.label
    types = Counter(entity.type for entity in record.entities or record.sensitive)
    return types.most_common(1)[0][0] if types else None


def _with_label_skew(
    classes: list[list[int]], clients: int, alpha: float, rng: random.Random
) -> list[list[int]]:
    """Deal each class out in shares drawn from a Dirichlet distribution."""
    parts: list[list[int]] = [[] for _ in range(clients)]
    for members in classes:
        # Beyond these bounds the draws underflow or overflow, and the shares no longer change.
        weights = [rng.gammavariate(min(max(alpha, 1e-6), 1e9), 1) for _ in range(clients)]
        if not any(weights):
            weights[rng.randrange(clients)] = 1
        totals = list(accumulate(weights))
        cuts = [0, *(round(len(members) * (total / totals[-1])) for total in totals)]
        for part, start, end in zip(parts, cuts, cuts[1:], strict=False):
            part += members[start:end]
    # A client without records could not take part.
    for part in parts:
        if not part:
            part.append(max(parts, key=len).pop())
    return parts


def split_records(records: list[Record], shares: tuple[float, float, float], rng: random.Random) -> Splits:
    """A random split in the file's order within each part. Training gets at least one record."""
    dev, test = (round(len(records) * share / sum(shares)) for share in shares[1:])
    room = len(records) - (shares[0] > 0)
    test = min(test, room)
    dev = min(dev, room - test)
    order = rng.sample(range(len(records)), len(records))
    parts = (order[dev + test :], order[:dev], order[dev : dev + test])
    return Splits(*([records[index] for index in sorted(part)] for part in parts))


def unique_name(entry: str, value: str, taken: set[str]) -> str:
    """A client's name that is safe in a file name, and unique even where file names ignore case."""
    base = name = entry + "-" + (re.sub(r"[^\w-]+", "_", value)[:32].strip("_-") or "_")
    number = 1
    while name.casefold() in taken:
        number += 1
        name = f"{base}-{number}"
    taken.add(name.casefold())
    return name
