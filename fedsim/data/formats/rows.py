"""What every format is read into, before the roles of its fields are known."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fedsim.data.limits import MAX_RECORDS
from fedsim.data.notes import Notes

Row = dict[str, Any]
# A line's number and its cells.
GridRow = tuple[int, list[str]]


@dataclass
class Rows:
    format: str
    notes: Notes
    items: list[Row] = field(default_factory=list)
    # Where each item starts, in the unit of `notes`.
    places: list[int] = field(default_factory=list)
    # The places at which documents start, where the file marks them.
    document_starts: list[int] = field(default_factory=list)
    encoding: str | None = None
    # A table's column names in order. Without a header they are "1", "2" and so on.
    columns: list[str] = field(default_factory=list)
    has_names: bool = True
    # Whether texts stay exactly as they are, as in JSON. Cells and lines are trimmed.
    is_verbatim: bool = False
    has_token_per_line: bool = False
    # Whether line breaks in its texts may have been CRLF before they were read as LF.
    had_crlf: bool = False
    # The options that the format settles, where the user has not.
    defaults: dict[str, str | bool] = field(default_factory=dict)

    def add(self, place: int, row: Row) -> None:
        if len(self.items) == MAX_RECORDS:
            raise self.notes.error(f"it holds more than the limit of {MAX_RECORDS:,} records.")
        self.items.append(row)
        self.places.append(place)


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines, split at LF only and a megabyte at a time, so that a large file is never held twice."""
    number, start = 1, 0
    while start < len(text):
        end = text.find("\n", start + 2**20)
        end = len(text) if end < 0 else end
        lines = text[start:end].split("\n")
        yield from enumerate(lines, number)
        number, start = number + len(lines), end + 1
