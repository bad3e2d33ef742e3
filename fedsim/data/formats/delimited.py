"""CSV, TSV and the like, and how to tell them from sentences with commas."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from fedsim.data import names
from fedsim.data.formats import table
from fedsim.data.formats.cells import CellSplitter
from fedsim.data.formats.rows import Rows
from fedsim.data.notes import Notes
from fedsim.data.source import DataSource
from fedsim.data.values import HANZI, is_categorical, is_number, mean_word_count

DELIMITERS = "\t;|,"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_SAMPLE_CHARACTERS = 2**20
_SAMPLE_ROWS = 300
# No line of text holds this, so a table split at it has one column.
_NO_DELIMITER = "\uffff"


@dataclass
class _Trial:
    """The top of the file, split at one delimiter."""

    splitter: CellSplitter
    lines: list[str]
    rows: list[list[str]]
    width: int
    has_known_header: bool

    @property
    def regularity(self) -> float:
        return sum(len(row) == self.width for row in self.rows) / max(len(self.rows), 1)

    @property
    def is_tight(self) -> bool:
        """Whether most delimiters have no space after them, unlike the commas of prose."""
        tight = sum(map(self.splitter.has_tight_delimiter, self.lines))
        return self.splitter.delimiter == "\t" or tight >= 0.5 * len(self.rows)

    def is_table(self) -> bool:
        if self.has_known_header:
            return True
        split = [row for row in self.rows if len(row) > 1]
        if len(split) < 0.6 * len(self.rows) or not split:
            return False
        if self.splitter.delimiter == "\t":
            return True
        if self.regularity < 0.6:
            # Text with unquoted delimiters, beside a column of labels.
            return self.is_tight and any(_are_labels([row[edge] for row in split], 4) for edge in (0, -1))
        regular = ([cell.strip() for cell in row] for row in split if len(row) == self.width)
        columns = list(zip(*regular, strict=True))
        if self.is_tight:
            return any(is_categorical(column) or _are_codes(column) for column in columns)
        # Only the outer columns count, since prose has numbers between commas: "May 1, 2023, at home".
        return any(
            all(map(is_number, column[1:] or column))
            or (self.regularity >= 0.9 and len(column) >= 10 and _are_labels(column, 1.5))
            for column in (columns[0], columns[-1])
        )


def _are_labels(column: Sequence[str], least_repeats: float) -> bool:
    return is_categorical(column) and 1 < len(set(column)) <= len(column) / least_repeats


def _are_codes(column: Sequence[str]) -> bool:
    return mean_word_count(column) <= 3 and not any(map(HANZI.search, column[1:]))


def read(text: str, source: DataSource, notes: Notes) -> Rows | None:
    """None if the text is no table."""
    delimiter = source.delimiter
    if hint := _EXCEL_HINT.match(text):
        delimiter, text = delimiter or hint[1], text[hint.end() - 1 :]
    trials = [_try(text[:_SAMPLE_CHARACTERS], candidate, source) for candidate in delimiter or DELIMITERS]
    tables = [trial for trial in trials if delimiter or trial.is_table()]
    if tables:
        best = max(tables, key=lambda trial: (trial.has_known_header, round(trial.regularity, 1)))
        if not (delimiter or source.format or best.has_known_header or best.is_tight):
            raise notes.error(
                f"it could be a table with a space after each '{best.splitter.delimiter}', or plain text. "
                "Set `delimiter`, or `format: lines`."
            )
    elif _is_single_column(trials[0].lines, source):
        best = _try(text[:_SAMPLE_CHARACTERS], _NO_DELIMITER, source)
    else:
        for trial in trials:
            if trial.width > 1 and len(trial.rows) > 1 and trial.regularity >= 0.9:
                notes.warn(
                    f"each line was read as one text, though '{trial.splitter.delimiter}' would split "
                    "the lines evenly; set `delimiter` if it is a table, or `format: lines` if not"
                )
        return None
    splitter = best.splitter
    grid = splitter.split_text(text, best.width, notes, splitter.uses_quotes(best.lines))
    return table.read(grid, "tsv" if splitter.delimiter == "\t" else "csv", source, notes)


def _try(sample: str, delimiter: str, source: DataSource) -> _Trial:
    splitter = CellSplitter(delimiter)
    lines = list(islice(filter(str.strip, sample.split("\n")), _SAMPLE_ROWS))
    widths = Counter(len(splitter.split_line(line)) for line in lines)
    grid = splitter.split_text(sample, max(widths, key=widths.__getitem__, default=1), Notes(""))
    rows = list(islice((cells for _, cells in grid if any(map(str.strip, cells))), _SAMPLE_ROWS))
    header = table.find_known_header(rows, source) if max(map(len, rows), default=0) > 1 else None
    if header is not None and len(rows[header]) > 1:
        below = rows[header + 1 :]
        if 2 * sum(len(row) > 1 for row in below) >= len(below):
            return _Trial(splitter, lines, rows[header:], len(rows[header]), has_known_header=True)
    widths = Counter(map(len, rows))
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    return _Trial(splitter, lines, rows, width, has_known_header=False)


def _is_single_column(lines: list[str], source: DataSource) -> bool:
    if source.format == "table" or source.header:
        return True
    headings = {*names.TEXT, *names.LABEL, *map(names.simple, source.texts)}
    if any(names.simple(line) in headings and not line.rstrip().endswith(".") for line in lines[:1]):
        return True
    if any(names.simple(line) in names.SURELY_TEXT for line in lines[1:4]):
        return True
    # A spreadsheet quotes exactly those cells that hold a quote or its delimiter, which may not be a comma.
    quoted = [line for line in lines if '"' in line]
    if not all(line[0] == line[-1] == '"' and '"' not in line[1:-1].replace('""', "") for line in quoted):
        return False
    return any('""' in line[1:-1] for line in quoted) or any(
        all('"' in line for line in lines if delimiter in line) and delimiter in "".join(quoted)
        for delimiter in ",;"
    )
