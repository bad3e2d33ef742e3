"""A record's class, from the ways in which tools write it."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from fedsim.data.formats.rows import Row
from fedsim.data.notes import BadRecord, Notes, excerpt
from fedsim.data.values import as_name, unpacked


def read_label(value: Any, notes: Notes, place: int) -> str | None:
    value = unpacked(value)
    if isinstance(value, dict):  # spaCy's `cats`
        if not all(isinstance(score, int | float) for score in value.values()):
            raise BadRecord(f"{excerpt(value)} is not a label.")
        value = [name for name, score in value.items() if score >= 0.5]
    if not isinstance(value, list):
        name = as_name(value)
        if isinstance(value, str) and name is not None and name != value.strip():
            notes.remark("Labels were brought to one spelling, such as 1 for 1.0.")
        return name
    chosen = sorted({name for item in value if (name := as_name(item))})
    if len(chosen) > 1:
        notes.warn("a record has several labels, which were joined into one class", place, "+".join(chosen))
    return "+".join(chosen) or None


def label_studio_choices(row: Row) -> Iterator[Any]:
    annotations = row.get("annotations") or row.get("completions")
    for annotation in annotations if isinstance(annotations, list) else ():
        match annotation:
            case {"result": list() as results}:
                for result in results:
                    match result:
                        case {"value": {"choices": list() as choices} as value} if "start" not in value:
                            yield from choices


def look_alikes(labels: Iterable[str]) -> list[list[str]]:
    """Groups that differ only in case, width or a final stop. They stay apart, perhaps by mistake."""
    groups = defaultdict(list)
    for label in sorted(set(labels)):
        groups[unicodedata.normalize("NFKC", label).casefold().rstrip(".,;:。 ")].append(label)
    return [group for group in groups.values() if len(group) > 1]
