"""From a grid of cells to rows: the header, and whatever people put above and below the data."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice

from fedsim.data import names
from fedsim.data.formats.rows import GridRow, Rows
from fedsim.data.limits import MAX_COLUMNS
from fedsim.data.notes import Notes, excerpt
from fedsim.data.source import DataSource
from fedsim.data.values import is_categorical, is_number, mean_word_count, word_count

_SAMPLE_ROWS = 300
_HEADER_DEPTH = 20
_KNOWN_NAMES = frozenset(names.TEXT + names.LABEL + names.IDENTIFIER + names.ENTITIES + names.TOKENS)
_KNOWN_NAMES |= frozenset(chain(*names.PAIRS))
_SENTENCE_END = re.compile(r"[.!。！；，]$")
_RULE = re.compile(r"[\s:+]*[-=][-=\s:+]*")
_TOTALS = ("total", "totals", "grandtotal", "sum", "合计", "总计")


def read(grid: Iterable[GridRow], format_name: str, source: DataSource, notes: Notes) -> Rows:
    filled = (row for row in grid if any(map(str.strip, row[1])))
    if type(source.header) is int:
        filled = (row for row in filled if row[0] >= source.header)
    top = list(islice(filled, _SAMPLE_ROWS))
    if not top:
        raise notes.error("it has no rows" + (" from `header` on." if source.header else "."))
    if max(len(cells) for _, cells in top) > MAX_COLUMNS:
        raise notes.error(f"it has more than the limit of {MAX_COLUMNS:,} columns.")
    for place, cells in top[:_HEADER_DEPTH]:
        if len(line := "".join(cells).strip()) > 1 and _RULE.fullmatch(line):
            raise notes.error(
                "it has a row of dashes, as in Markdown. Save the table as CSV without it.", place
            )
    first, has_header = _locate_table(top, source, notes)
    for place, cells in top[:first]:
        notes.warn(
            "what stands above the table was left out; set `header` if that is wrong", place, _show(cells)
        )
    body = top[first + has_header :]
    if has_header:
        heading = top[first][1]
    else:
        heading = [""] * Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    rows = Rows(format_name, notes, columns=_column_names(heading, notes), has_names=has_header)
    width, heading_width = len(heading), _extent(heading)
    for place, cells in chain(body, filled):
        if cells == heading:
            notes.warn("a repeat of the header was left out", place)
        elif _extent(cells) > width or (len(cells) == 1 and (heading_width or width) > 1):
            notes.reject(
                f"it has {len(cells)} {'cells' if len(cells) > 1 else 'cell'} where the table has {width}. "
                "Put double quotes around a cell with the delimiter or a line break, and double those in it.",
                place,
            )
        else:
            if len(cells) < (heading_width or width):
                notes.warn("a row is short of cells, and its last columns were taken as empty", place)
            rows.add(place, dict(zip(rows.columns, chain(cells, [""] * width), strict=False)))
    _drop_totals(rows)
    return rows


def find_known_header(rows: list[list[str]], source: DataSource) -> int | None:
    """The row near the top that holds most of the usual column names, or of those in the config."""
    known = _KNOWN_NAMES | {names.simple(name) for name in source.named_columns if not name.isdigit()}
    least_filled = min(2, max(map(_filled_count, rows)))
    scores = {}
    for index, row in enumerate(rows[:_HEADER_DEPTH]):
        if len(row) > MAX_COLUMNS or _filled_count(row) < least_filled or not _could_be_names(row):
            continue
        # A cell that recurs in other rows is a label, such as "question", and not a column's name.
        hits = sum(
            names.simple(cell) in known
            and not any(other != row and other[position : position + 1] == [cell] for other in rows)
            for position, cell in enumerate(row)
        )
        above = rows[:index]
        follows_data = sum(_filled_count(other) >= _filled_count(row) for other in above) > 2
        if hits > follows_data:
            scores[index] = (hits, _filled_count(row))
    return max(scores, key=scores.__getitem__, default=None)


def _locate_table(top: list[GridRow], source: DataSource, notes: Notes) -> tuple[int, bool]:
    """The index of the table's first row, and whether that is a header."""
    if type(source.header) is int:
        return 0, True
    if source.header is False:
        return 0, False
    rows = [cells for _, cells in top]
    if (known := find_known_header(rows, source)) is not None:
        return known, True
    first = _count_title_rows(top)
    if source.header:
        return first, True
    place, cells = top[first]
    if not _is_header(cells, rows[first + 1 :], place, notes):
        return first, False
    notes.warn("this was taken for the header; set `header: false` if it is a record", place, _show(cells))
    return first, True


def _count_title_rows(top: list[GridRow]) -> int:
    """Titles have one cell. Export details have fewer cells than the table, and a gap below them."""
    counts = [_filled_count(cells) for _, cells in top]
    usual = sorted(counts)[len(counts) // 2]
    titles = 0
    for index, count in enumerate(counts[: min(_HEADER_DEPTH, len(top) - 1)]):
        if count >= usual:
            break
        if (count == 1 and titles == index) or top[index + 1][0] > top[index][0] + 1:
            titles = index + 1
    return titles


def _is_header(row: list[str], below: list[list[str]], place: int, notes: Notes) -> bool:
    if not below or not _could_be_names(row):
        return False
    is_unlike_numbers = is_shorter = is_unlike_labels = False
    for position, cell in enumerate(cell.strip() for cell in row):
        column = [other[position].strip() for other in below if position < len(other) and other != row]
        column = [value for value in column if value]
        if not cell or not column:
            continue
        if cell in column and is_categorical(column):
            return False
        is_unlike_numbers |= all(map(is_number, column))
        is_unlike_labels |= is_categorical(column)
        is_shorter |= 2 * word_count(cell) < mean_word_count(column)
    if is_shorter and not (is_unlike_numbers or is_unlike_labels) and len(below) < _HEADER_DEPTH:
        raise notes.error(
            f"{_show(row)} could be a header or a record. Set `header` to true or false.", place
        )
    return is_unlike_numbers or (is_shorter and is_unlike_labels)


def _could_be_names(row: list[str]) -> bool:
    cells = [cell.strip() for cell in row if cell.strip()]
    unlike = sum(
        word_count(cell) > 5 or is_number(cell) or (word_count(cell) > 2 and bool(_SENTENCE_END.search(cell)))
        for cell in cells
    )
    # Wide tables may well have a year or a survey question among their names.
    return unlike <= len(cells) // 5


def _column_names(heading: list[str], notes: Notes) -> list[str]:
    """A column without a name, or with that of an earlier one, goes by its position."""
    columns: dict[str, None] = {}
    for position, cell in enumerate(heading, 1):
        name = " ".join(cell.split()) or str(position)
        if name in columns:
            notes.warn(f"two columns are called {excerpt(name)}; the later one goes by its position")
            name = str(position)
        while name in columns:
            name += "'"
        columns[name] = None
    return list(columns)


def _drop_totals(rows: Rows) -> None:
    if not rows.items or len(rows.columns) < 2:
        return
    cells = [cell.strip() for cell in rows.items[-1].values() if cell.strip()]
    if names.simple(cells[0]) in _TOTALS and all(map(is_number, cells[1:])):
        rows.items.pop()
        rows.notes.warn("a row of totals was left out", rows.places.pop())


def _filled_count(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _extent(cells: list[str]) -> int:
    """The number of cells up to the last that holds something."""
    extent = len(cells)
    while extent and not cells[extent - 1].strip():
        extent -= 1
    return extent


def _show(cells: list[str]) -> str:
    return excerpt(", ".join(filter(None, map(str.strip, cells))))
