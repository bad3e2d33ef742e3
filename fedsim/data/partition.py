"""Dividing records: one source among several clients, and one client's records into train, dev and test.

A person is never divided.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate
from statistics import mode

from fedsim.data.corpus import Corpus
from fedsim.data.limits import MAX_CLIENTS
from fedsim.data.notes import excerpt
from fedsim.data.people import places_by_person
from fedsim.data.records import Record, Splits
from fedsim.data.source import Partition
from fedsim.data.tasks import Task

# The places of one person's records.
Person = list[int]


def partition(corpus: Corpus, rule: Partition, task: Task, rng: random.Random) -> dict[str, list[Record]]:
    """The parts, under the number or column value that tells them apart."""
    if rule.clients is None:
        return _by_column(corpus, rule.by or "")
    records = corpus.records
    people = _shuffled_people(records, rng)
    if len(people) < rule.clients:
        kind = "records" if len(people) == len(records) else "people"
        raise corpus.notes.error(
            f"its {len(people)} {kind} are too few for `partition` over {rule.clients} clients."
        )
    if rule.alpha is None:
        parts = [people[first :: rule.clients] for first in range(rule.clients)]
    else:
        classes = defaultdict(list)
        for person in people:
            classes[mode(_class_of(records[place], task) for place in person)].append(person)
        parts = _with_label_skew(list(classes.values()), rule.clients, rule.alpha, rng)
    return {str(number): _records_of(part, records) for number, part in enumerate(parts, 1)}


def _shuffled_people(records: list[Record], rng: random.Random) -> list[Person]:
    people = places_by_person(record.person for record in records)
    return rng.sample(people, len(people))


def _records_of(people: Iterable[Person], records: list[Record]) -> list[Record]:
    return [records[place] for place in sorted(place for person in people for place in person)]


def _by_column(corpus: Corpus, column: str) -> dict[str, list[Record]]:
    parts = defaultdict(list)
    if None in corpus.groups:
        raise corpus.notes.error(
            f"{excerpt(column)} is empty, so the record has no client.",
            corpus.places[corpus.groups.index(None)],
        )
    for person in places_by_person(record.person for record in corpus.records):
        groups = [str(corpus.groups[place]) for place in person]
        if len(set(groups)) > 1:
            corpus.notes.warn(
                f"a person has several values of {excerpt(column)}, and went whole to the commonest",
                corpus.places[person[0]] if corpus.places else None,
            )
        parts[mode(groups)].append(person)
    if len(parts) > MAX_CLIENTS:
        raise corpus.notes.error(
            f"{excerpt(column)} has {len(parts):,} values, over the limit of {MAX_CLIENTS:,} clients."
        )
    return {group: _records_of(parts[group], corpus.records) for group in sorted(parts)}


def _class_of(record: Record, task: Task) -> str | None:
    if task.learns_from != "entities":
        return record.label
    types = Counter(entity.type for entity in record.entities or record.sensitive)
    return types.most_common(1)[0][0] if types else None


def _with_label_skew(
    classes: list[list[Person]], clients: int, alpha: float, rng: random.Random
) -> list[list[Person]]:
    """Deal each class out in shares drawn from a Dirichlet distribution."""
    parts: list[list[Person]] = [[] for _ in range(clients)]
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
    """A random split of the people, in the file's order within each part. Training gets at least one."""
    people = _shuffled_people(records, rng)
    dev, test = (round(len(people) * share / sum(shares)) for share in shares[1:])
    room = len(people) - (shares[0] > 0)
    test = min(test, room)
    dev = min(dev, room - test)
    parts = (people[dev + test :], people[:dev], people[dev : dev + test])
    return Splits(*(_records_of(part, records) for part in parts))


def unique_name(entry: str, value: str, taken: set[str]) -> str:
    """A client's name that is safe in a file name, and unique even where file names ignore case."""
    base = name = entry + "-" + (re.sub(r"[^\w-]+", "_", value)[:32].strip("_-") or "_")
    number = 1
    while name.casefold() in taken:
        number += 1
        name = f"{base}-{number}"
    taken.add(name.casefold())
    return name
