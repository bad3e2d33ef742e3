"""Plain text, one record a line, with or without fastText's labels."""

import re

from fedsim.data.formats.rows import Rows, numbered_lines
from fedsim.data.notes import Notes

_FASTTEXT_LABELS = re.compile(r"(?:__label__\S+\s+)+")


def read(text: str, notes: Notes) -> Rows:
    rows = Rows("lines", notes)
    for number, line in numbered_lines(text):
        if labels := _FASTTEXT_LABELS.match(line):
            names = labels[0].replace("__label__", "").split()
            rows.add(number, {"text": line[labels.end() :], "label": names})
        elif line.strip():
            rows.add(number, {"text": line})
    return rows
