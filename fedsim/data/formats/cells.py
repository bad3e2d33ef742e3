"""Splitting delimited text into cells.

The `csv` module lets one stray quote swallow the rows after it, and published TSV files are full of
them. Here a cell is quoted only if its quotes are well formed; any other quote is part of the text.
"""

import re
from collections.abc import Iterator

from fedsim.data.formats.rows import GridRow, numbered_lines
from fedsim.data.notes import Notes


class CellSplitter:
    def __init__(self, delimiter: str) -> None:
        self.delimiter = delimiter
        separator = re.escape(delimiter)
        padding = "" if delimiter == " " else " *"
        ending = rf"{padding}(?={separator}|\n|\Z)"
        self._quoted = re.compile(rf'{padding}"([^"]*(?:""[^"]*)*)"{ending}')
        self._bare = re.compile(rf"[^{separator}\n]*")
        # Prose puts a space after its commas, and a thousands comma between digits.
        self._tight = re.compile(rf"{separator}(?! )(?!(?<=\d,)\d{{3}}(?!\d))")

    def has_tight_delimiter(self, line: str) -> bool:
        return self._tight.search(line) is not None

    def split_line(self, line: str) -> list[str]:
        return self._split_record(line, 0)[0] if '"' in line else line.split(self.delimiter)

    def uses_quotes(self, lines: list[str]) -> bool:
        """False for a TSV whose writer evidently never quoted, so that `"Yes."` keeps its quotes."""
        if self.delimiter != "\t":
            return True
        cells = [cell for line in lines for cell in line.split("\t") if '"' in cell]
        quoted = [cell for cell in cells if self._quoted.fullmatch(cell)]
        inner = sum('"' in cell.strip()[1:-1].replace('""', "") for cell in cells)
        return inner < max(len(quoted), 1) or any('""' in cell for cell in quoted)

    def split_text(self, text: str, width: int, notes: Notes, use_quotes: bool = True) -> Iterator[GridRow]:
        """Rows of a table that is expected to have `width` columns."""
        position = resume_at = 0
        for number, line in numbered_lines(text):
            start, position = position, position + len(line) + 1
            if start < resume_at:
                continue
            if '"' not in line or not use_quotes:
                yield number, line.split(self.delimiter)
                continue
            cells, end = self._split_record(text, start)
            if end >= position and self._are_separate_rows(text[start:end], width):
                notes.warn(
                    "a quote that opens a cell and does not close on its line was kept as text", number
                )
                cells, end = self.split_line(line), start
            resume_at = end + 1
            yield number, cells

    def _split_record(self, text: str, position: int) -> tuple[list[str], int]:
        cells = []
        while True:
            if match := self._quoted.match(text, position):
                cells.append(match[1].replace('""', '"'))
            elif match := self._bare.match(text, position):
                cells.append(match[0])
            position = match.end() if match else position
            if not text.startswith(self.delimiter, position):
                return cells, position
            position += 1

    def _are_separate_rows(self, record: str, width: int) -> bool:
        lines = [line for line in record.split("\n") if line.strip()]
        return width > 1 and all(
            line.count(self.delimiter) == width - 1
            and (self.delimiter == "\t" or self.has_tight_delimiter(line))
            for line in lines
        )
