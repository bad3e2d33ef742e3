"""Reading the column that says whose each record is. No message quotes its values."""

import re
from collections.abc import Iterable, Sequence

from fedsim.data import names
from fedsim.data.notes import BadRecord, Notes, excerpt
from fedsim.data.values import Value, as_name, unpacked

# What exports write for a missing value. Case matters, since Na is a name.
_MISSING = re.compile(r"NA|(?i:n/a|<na>|null|none|unknown|\\N)|[-?.]+")
# A spreadsheet shows a long number so, and saves no more digits than it shows.
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?[eE]\+0*[1-9]\d*")
_LARGEST_EXACT_FLOAT = 2**53


class PersonColumn:
    def __init__(self, name: str, notes: Notes) -> None:
        self._name, self._notes = excerpt(name), notes
        self._spellings: dict[str, str] = {}

    def key(self, value: Value, place: int) -> str:
        """Equal for one person. In doubt two ids are one, since that never puts anyone in two splits."""
        if isinstance(unpacked(value), list | dict) and value:
            raise BadRecord(f"its {self._name} is a list or an object, where `person` needs one id.")
        spelling = as_name(value)
        if spelling is None or _MISSING.fullmatch(spelling):
            raise BadRecord(f"its {self._name} is empty or marked as missing, so the record has no person.")
        if _ROUNDED.fullmatch(spelling) or (isinstance(value, float) and abs(value) >= _LARGEST_EXACT_FLOAT):
            raise BadRecord(f"its {self._name} is a rounded number. Export the ids as text.")
        key = spelling.lstrip("0") if spelling.isdecimal() else spelling.casefold()
        if self._spellings.setdefault(key, spelling) != spelling:
            self._notes.warn(
                f"ids in {self._name} that differ only in case or leading zeros were read as one person",
                place,
            )
        return key


def hint_at_person(unused: Iterable[Sequence[str]], notes: Notes) -> None:
    """`unused` has each unread column's path."""
    if found := next((path for path in unused if names.is_person(path)), None):
        notes.warn(
            f"{excerpt('.'.join(found))} looks like a person's id. Set `person` to it, or one person's "
            "records may be split up and protected one by one"
        )
