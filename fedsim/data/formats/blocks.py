"""Records as sections under marker lines such as `===QUERY===`. The first marker starts each record."""

import re

from fedsim.data.formats.rows import Rows, numbered_lines
from fedsim.data.notes import Notes, excerpt
from fedsim.data.values import Value, unpacked

_MARKER = re.compile(r"={3,} ?(\w[\w ]{0,40}?) ?={3,}[ \t]*$", re.MULTILINE)


def has_markers(text: str) -> bool:
    return _MARKER.match(text[:1000].lstrip()) is not None


def read(text: str, notes: Notes) -> Rows:
    rows = Rows("blocks", notes)
    first_name = None
    section: list[Value] = []
    for number, line in numbered_lines(text):
        if marker := _MARKER.match(line.strip()):
            first_name = first_name or marker[1]
            if marker[1] == first_name:
                rows.add(number, {})
            elif marker[1] in rows.items[-1]:
                raise notes.error(f"a second {marker[1]} section comes before the next {first_name}.", number)
            section = rows.items[-1][marker[1]] = []
        elif line.strip():
            value = unpacked(line) if line.lstrip().startswith("{") else line
            if isinstance(value, str) and value.lstrip().startswith('{"'):
                notes.reject(f"{excerpt(line)} is not valid JSON.", number)
            else:
                section.append(value)
    for row in rows.items:
        for name, values in row.items():
            if all(isinstance(value, str) for value in values):
                row[name] = "\n".join(values).rstrip()
    return rows
