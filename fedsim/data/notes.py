"""What a reader has to tell the user about one file, so that nothing is dropped or changed silently."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from fedsim.base.errors import InputError

_PLACES_LISTED = 5
_EXAMPLE = re.compile(r""" \((?=[^)]*['"]).*\)(?=\.$)""", re.DOTALL)


class BadRecord(Exception):
    """One record cannot be read. The caller adds its line through `Notes.reject`."""

    def __init__(self, message: str, token: int = 0) -> None:
        super().__init__(message)
        self.token = token


@dataclass
class _Warning:
    example: str
    count: int = 0
    places: list[int] = field(default_factory=list)


class Notes:
    def __init__(self, name: str, skip_bad_records: bool = False) -> None:
        self.name = name
        # What a place is counted in: lines of text, rows of a sheet, or records where there are neither.
        self.unit = "line"
        # In a folder, the file at each place. A name may be a person's, so a warning shows it as an example.
        self.files: list[str] = []
        # Information that `inspect` and `convert` show, and a run does not.
        self.remarks: list[str] = []
        self._skip_bad_records = skip_bad_records
        self._warnings: dict[str, _Warning] = {}

    def error(self, message: str, place: int | None = None) -> InputError:
        where = Path(self.name, self.files[place - 1]) if place and self.files else None
        return InputError(f"{where or self._where([] if place is None else [place])}: {message}")

    def reject(self, message: str, place: int) -> None:
        if not self._skip_bad_records:
            raise self.error(f"{message} Correct it, or set `skip_bad_records: true`.", place)
        self.warn("a bad record was left out", place, message.removesuffix("."))

    def warn(self, message: str, place: int | None = None, example: str = "") -> None:
        """Warnings with the same message become one, with the first example."""
        if place and self.files:
            example = f"in {excerpt(self.files[place - 1], 200)}, {example}".removesuffix(", ")
        warning = self._warnings.setdefault(message, _Warning(example))
        warning.count += 1
        if place is not None and len(warning.places) < _PLACES_LISTED and place not in warning.places:
            warning.places.append(place)

    def remark(self, message: str) -> None:
        if message not in self.remarks:
            self.remarks.append(message)

    @property
    def warnings(self) -> list[str]:
        lines = []
        for message, warning in self._warnings.items():
            details = [f"{warning.count:,} times"] if warning.count > 1 else []
            if warning.example:
                details.append(f"first: {warning.example}" if details else warning.example)
            more = ", ..." if warning.count > len(warning.places) == _PLACES_LISTED else ""
            ending = f" ({'; '.join(details)})." if details else "."
            lines.append(f"{self._where(warning.places)}{more}: {message}{ending}")
        return lines

    def _where(self, places: list[int]) -> str:
        if not places:
            return self.name
        return f"{self.name}, {self.unit}{'s' if len(places) > 1 else ''} {', '.join(map(str, places))}"


def without_examples(warning: str) -> str:
    """For logs. An example quotes the data, and stands in brackets at the end."""
    return _EXAMPLE.sub("", warning)


def excerpt(value: object, length: int = 40) -> str:
    text = str(value)
    return repr(text if len(text) <= length else text[:length] + "...")


def listed(names: list[str]) -> str:
    return ", ".join(map(excerpt, names[:12])) + (", ..." if len(names) > 12 else "")
