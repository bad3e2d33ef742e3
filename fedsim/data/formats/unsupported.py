"""Annotated text that no reader understands. Read as it stands, its markup would be trained on as text."""

import re
from itertools import islice

from fedsim.data.formats.rows import numbered_lines
from fedsim.data.notes import Notes

_SAMPLE_LINES = 200
# What a file looks like, a pattern for its lines, and the share of them that must be exceeded.
Signatures = list[tuple[str, str, float]]

# Checked before a file is tried as a table.
LAYOUTS: Signatures = [
    (
        "a brat .ann file without its text (name the folder that holds both)",
        r"^T\d+\s\S+ \d+ \d+(?:;\d+ \d+)*\s",
        0.1,
    ),
    ("WebAnno TSV", r"^#FORMAT=WebAnno|^#Text=", 0),
    ("CoNLL-U", r"^# global\.columns|^\d+\t[^\t]+\t[^\t]+\t(?:[A-Z]+|_)(?:\t[^\t]+){2}\t(?:\d+|_)\t", 0.3),
    ("PubTator", r"^\d+\|[ta]\|", 0),
    ("an i2b2 concept file", r'^c=".*" \d+:\d+ \d+:\d+\|\|', 0.1),
    ("Python source", r"""["']entities["']\s*:\s*\[\s*\(\d""", 0.1),
    ("YAML", r"^nlu:$|^\s*- (?:text|intent): ", 0.02),
    ("ARFF", r"(?i)^@attribute\s", 0),
    ("CoNLL with phrases for tokens or uneven columns", r"\s(?:O|[BIMES][-_][^\W\d]\S*)$", 0.7),
]
# Checked before a file is read as plain lines.
MARKUP: Signatures = [
    ("text with inline tags", r"<(?!div|span|font|code|strong)(\w{3,})\b[^<>]*>[^<]+</\1>|<START:\w+>", 0.2),
    (
        "text with inline annotations",
        r"\]\([A-Za-z_]+\)|\]\{\"entity\"|\{\{\w+:[^}]|#\w+\*\]|\[[A-Z]{3,} : ",
        0.2,
    ),
    ("tokens with their tags attached", r"(?:\S[/|_](?:O|[BI]-\w+|NNP?S?|DT|n[rst]?|v)(?:\s.*|$)){2}", 0.4),
    ("a treebank", r"^\((?:ROOT|TOP|S|\d)? ?\(\S+ ", 0.02),
    ("lines of tags between lines of tokens", r"^(?:(?:O|[BI]-\S+)(?:\s+|$)){2,}$", 0.25),
    ("CoNLL with uneven columns", r"^(?:\S+\s+){1,9}(?:O$|[BIMES]-[A-Z])", 0.7),
    ("a table drawn with dashes", r"^(?=.*(?:[-=]{2} +[-=]{2}|-[ :]*[|+]|[┼┬╪]))[-=|+: \u2500-\u257f]+$", 0),
]


def refuse(text: str, signatures: Signatures, notes: Notes) -> None:
    lines = list(islice((line[:1000] for _, line in numbered_lines(text) if line.strip()), _SAMPLE_LINES))
    for name, pattern, share in signatures:
        if sum(re.search(pattern, line) is not None for line in lines) > share * len(lines):
            raise notes.error(
                f"it looks like {name}, which fedsim does not read. Export it as JSON with spans, as "
                "CoNLL with a column of tags, or as CSV. If it is no such thing, set `format`."
            )
