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
    """`record` where nothing says whose the records are, so that each, with copies and windows, is one."""
    texts: dict[str, list[str]] = {}
    for record in records:
        texts.setdefault(record.window_of or record.id, []).append(record.plain_text)
    is_named = (
        each.person and texts.get(each.person) != texts[each.window_of or each.id] for each in records
    )
    return "person" if any(is_named) else "record"
