"""Marking what the user calls sensitive: values of other columns, and patterns."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping

from fedsim.data.notes import Notes, excerpt
from fedsim.data.offsets import occurrences
from fedsim.data.patterns import READY_PATTERNS
from fedsim.data.records import Entity, Record
from fedsim.data.source import Sensitive
from fedsim.data.values import Value, as_name, unpacked

_LIST_SEPARATOR = re.compile("[、;；|，]")


class Marker:
    def __init__(self, sensitive: Sensitive, notes: Notes, flags: int = 0) -> None:
        ready = {
            name.upper(): pattern for name, pattern in READY_PATTERNS.items() if name in sensitive.patterns
        }
        # As one expression, so that the digits of a phone number are not an ID number as well.
        either = "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in ready.items())
        self._ready = re.compile(either, flags) if ready else None
        self._patterns = [(kind, re.compile(pattern, flags)) for kind, pattern in sensitive.regex.items()]
        self._kinds = [*sensitive.columns, *sensitive.regex, *ready]
        self._notes = notes
        self._found: Counter[str] = Counter()

    def mark(self, record: Record, columns: Mapping[str, Value], place: int | None = None) -> Record:
        if not self._kinds:
            return record
        spans = [
            Entity(start, end, name)
            for name, value in columns.items()
            for start, end in self._locate(record.text, name, unpacked(value), place)
        ]
        for kind, pattern in self._patterns:
            spans += [
                Entity(*match.span(), kind) for match in pattern.finditer(record.text) if match[0].strip()
            ]
        if self._ready:
            spans += [
                Entity(*match.span(), str(match.lastgroup)) for match in self._ready.finditer(record.text)
            ]
        self._found.update(span.type for span in spans)
        # A span counts once, however many rules find it.
        annotated = {entity[:2] for entity in record.entities}
        new = {span[:2]: span for span in reversed((*record.sensitive, *spans)) if span[:2] not in annotated}
        return dataclasses.replace(record, sensitive=tuple(sorted(new.values())))

    def report_unmatched(self) -> None:
        for kind in self._kinds:
            if not self._found[kind]:
                self._notes.warn(f"nothing in the text matches {excerpt(kind)} of `sensitive`")

    def _locate(self, text: str, name: str, value: Value, place: int | None) -> list[tuple[int, int]]:
        spans = []
        for item in filter(None, map(as_name, value if isinstance(value, list) else [value])):
            found = occurrences(text, item) or [
                span for part in _LIST_SEPARATOR.split(item) for span in occurrences(text, part)
            ]
            if not found:
                self._notes.warn(
                    f"the value of {excerpt(name)} is not in the text, so it is not marked", place
                )
            spans += found
        return spans
