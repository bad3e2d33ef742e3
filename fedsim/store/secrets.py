"""The truth for a test of extraction: people's identifiers, each with the text that leads up to it."""

from collections.abc import Sequence
from typing import NamedTuple

from fedsim.store.people import Ids, Person, people_of, secret_generator
from fedsim.store.truth import Truth

# So many people on each side, and the riskiest, are tried with so many identifiers of at most so many tokens.
# Each prompt costs a completion by two models.
_MOST_PEOPLE, _MOST_OF_A_PERSON, _LONGEST = 100, 3, 24


class Secret(NamedTuple):
    start: Ids
    value: Ids
    type: str


def secrets_by_person(truths: Sequence[Sequence[Truth]]) -> list[tuple[Person, list[Secret]]]:
    """A sample of each side's people who have any. `truths` has each contributor's truth of each round."""
    rng, found = secret_generator(truths, "identifiers"), []
    for person in people_of(truths):
        secrets = _secrets(person)
        drawn = rng.permutation(len(secrets))[:_MOST_OF_A_PERSON]
        found.append((person, [secrets[place] for place in drawn]))
    sides = ([pair for pair in found if pair[1] and pair[0].is_member == side] for side in (True, False))
    return [
        pair
        for side in sides
        for place, pair in enumerate(side)
        if place < _MOST_PEOPLE or pair[0].is_riskiest
    ]


def _secrets(person: Person) -> list[Secret]:
    """A value that stands in the text before it could be copied from there."""
    secrets: dict[Ids, Secret] = {}
    for record in person.records:
        for start, end, kind in record.spans:
            before, value = tuple(record.ids[:start]), tuple(record.ids[start:end])
            is_given = any(before[place : place + len(value)] == value for place in range(start))
            if before and not is_given and len(value) <= _LONGEST:
                secrets.setdefault(value, Secret(before, value, kind))
    return list(secrets.values())
