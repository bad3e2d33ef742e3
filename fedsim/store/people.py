"""The truth by person: whose records an update holds, and who can be compared with them."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedsim.store.truth import TrueRecord, Truth

Ids = tuple[int, ...]
# The riskiest are this share of all people, up to this number.
_RISKIEST_SHARE, _MOST_RISKIEST = 0.2, 100


@dataclass(frozen=True)
class Person:
    # Their distinct texts that nobody else holds. Of a member, only those that were trained on.
    records: Sequence[TrueRecord]
    is_member: bool = False
    # Their client's place among the update's contributors.
    client: int = 0
    # How many distinct texts they hold in all, and how many records with the copies.
    texts: int = 1
    held: int = 1
    is_riskiest: bool = False

    @property
    def size_class(self) -> int:
        """1 record, 2 to 3, 4 to 7, and so on. Whoever has more is more often in a batch."""
        return self.held.bit_length()


@dataclass
class _Holder:
    client: int
    records: dict[Ids, TrueRecord] = field(default_factory=dict)
    copies: Counter[Ids] = field(default_factory=Counter)
    trained: set[Ids] = field(default_factory=set)


def secret_generator(truths: Sequence[Sequence[Truth]], purpose: str) -> np.random.Generator:
    """Seeded by what was trained on. Its draws then tell an attack nothing, and the control gets the same."""
    trained = {tuple(record.ids) for rounds in truths for truth in rounds for record in truth.records}
    return np.random.default_rng(list(hashlib.sha256(repr((purpose, sorted(trained))).encode()).digest()))


def people_of(truths: Sequence[Sequence[Truth]]) -> list[Person]:
    """Everyone who can be tested, shuffled. `truths` has, for each contributor, the truth of each round.

    A member is a person with any record in the update. A text that several people hold says nothing of any
    one of them, and is left out.
    """
    holders = _holders(truths)
    owners = Counter(ids for holder in holders for ids in holder.records)
    people = []
    for holder in holders:
        own = sorted(ids for ids in holder.records if owners[ids] == 1)
        if records := [holder.records[ids] for ids in own if ids in holder.trained or not holder.trained]:
            people.append(
                Person(records, bool(holder.trained), holder.client, len(own), holder.copies.total())
            )
    people.sort(key=lambda person: person.records[0].ids)
    shuffled = [people[place] for place in secret_generator(truths, "people").permutation(len(people))]
    return _with_riskiest(shuffled, holders)


def _holders(truths: Sequence[Sequence[Truth]]) -> list[_Holder]:
    """A text without a person is its own. People with the very same texts are copies of one."""
    named: dict[tuple[int, Hashable], _Holder] = {}
    for client, rounds in enumerate(truths):
        for truth in rounds:
            # Several epochs use a record several times.
            used = {(record.id, record.key): record for record in truth.records}.values()
            copies: dict[Hashable, Counter[Ids]] = defaultdict(Counter)
            for records, is_trained in ((truth.others, False), (used, True)):
                for record in records:
                    ids = tuple(record.ids)
                    holder = named.setdefault((client, record.person or ids), _Holder(client))
                    copies[record.person or ids][ids] += 1
                    if is_trained or ids not in holder.records:
                        holder.records[ids] = record
                    if is_trained:
                        holder.trained.add(ids)
            for name, counts in copies.items():
                named[client, name].copies |= counts
    merged: dict[frozenset[Ids], _Holder] = {}
    for holder in named.values():
        if (first := merged.setdefault(frozenset(holder.records), holder)) is not holder:
            first.copies += holder.copies
            first.trained |= holder.trained
    return list(merged.values())


def _with_riskiest(people: Sequence[Person], holders: Sequence[_Holder]) -> list[Person]:
    """Those with most records, and among equals those with the rarest words. Membership has no part in it."""
    words = [{token for ids in holder.records for token in ids} for holder in holders]
    users = Counter(token for tokens in words for token in tokens)
    rarity: dict[Ids, float] = {}
    for holder, tokens in zip(holders, words, strict=True):
        rarity |= dict.fromkeys(holder.records, math.fsum(1 / users[token] for token in tokens))
    ranked = sorted(
        range(len(people)),
        key=lambda place: (-people[place].held, -rarity[tuple(people[place].records[0].ids)]),
    )
    riskiest = set(ranked[: min(_MOST_RISKIEST, math.ceil(_RISKIEST_SHARE * len(people)))])
    return [replace(person, is_riskiest=place in riskiest) for place, person in enumerate(people)]
