"""Whose records are whose."""

from collections.abc import Iterable, Sequence
from typing import Literal

from fedsim.data.records import Record

# What an epsilon protects.
PrivacyUnit = Literal["record", "person"]


def places_by_person(persons: Iterable[str]) -> list[list[int]]:
    """Each person's places among `persons`, in order of appearance. An empty person stands alone."""
    places: dict[str | int, list[int]] = {}
    for place, person in enumerate(persons):
        places.setdefault(person or place, []).append(place)
    return list(places.values())


def count_people(records: Iterable[Record]) -> int:
    return len(places_by_person(record.person for record in records))


def privacy_unit(records: Sequence[Record]) -> PrivacyUnit:
    """`record` where nothing says whose the records are, so that each, with its copies, is a person."""
    texts = {record.id: record.plain_text for record in records}
    is_named = (
        record.person not in ("", record.id) and texts.get(record.person) != record.plain_text
        for record in records
    )
    return "person" if any(is_named) else "record"
