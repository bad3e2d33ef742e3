"""Excel workbooks."""

import datetime
import io
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from fedsim.base.errors import InputError, suggest
from fedsim.data import names
from fedsim.data.formats import conll, table
from fedsim.data.formats.rows import GridRow, Rows
from fedsim.data.notes import Notes, excerpt, listed
from fedsim.data.source import DataSource
from fedsim.data.text import check_size

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet


def read(raw: bytes, source: DataSource, notes: Notes) -> Rows:
    import openpyxl

    notes.unit = "row"
    try:
        members = zipfile.ZipFile(io.BytesIO(raw)).infolist()
        if not any(member.filename.startswith("xl/") for member in members):
            raise notes.error(
                "it is a zip archive, but no xlsx workbook. Unpack it, or save it as xlsx or CSV."
            )
        check_size(f"{notes.name}, unpacked,", sum(member.file_size for member in members))
        # openpyxl warns of styles and extensions that it would lose on saving, which never happens here.
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
            return _read_sheet(book.worksheets, source, notes)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise notes.error(
            f"the workbook is damaged ({error}). Save it again, or export it as CSV."
        ) from error


def _read_sheet(sheets: list["ReadOnlyWorksheet"], source: DataSource, notes: Notes) -> Rows:
    tops = {sheet.title: list(islice(_grid(sheet), conll.SAMPLE_LINES)) for sheet in sheets}
    title = _choose_sheet(tops, source, notes)
    grid = _grid(next(sheet for sheet in sheets if sheet.title == title))
    width = max((len(cells) for _, cells in tops[title]), default=0)
    # A sheet does not store the empty cells at the end of a row.
    sample = [(number, cells + [""] * (width - len(cells))) for number, cells in tops[title]]
    padded = ((number, cells + [""] * (width - len(cells))) for number, cells in grid)
    if source.format != "table" and (layout := conll.find_layout(sample, source, notes)):
        rows = conll.read(padded, layout, notes)
        rows.format = "xlsx"
        return rows
    rows = table.read(padded, "xlsx", source, notes)
    rows.had_crlf = True
    return rows


def _choose_sheet(tops: dict[str, list[GridRow]], source: DataSource, notes: Notes) -> str:
    if source.part:
        for position, title in enumerate(tops, 1):
            if names.simple(source.part) in (names.simple(title), str(position)):
                return title
        raise notes.error(f"there is no sheet {excerpt(source.part)}. {suggest(source.part, tops)}")
    filled = {title: [cells for _, cells in top if any(cells)] for title, top in tops.items()}
    titles = [title for title, rows in filled.items() if rows]
    if len(titles) <= 1:
        return titles[0] if titles else next(iter(tops))
    sizes = {title: sum(len(cell) for cells in filled[title] for cell in cells) for title in titles}
    large = [title for title in titles if 5 * sizes[title] > max(sizes.values())]
    tables = [title for title in titles if max(map(len, filled[title])) > 1]
    headed = [title for title in tables if table.find_known_header(filled[title][:50], source) is not None]
    # Beside a table with a header, a single column is a sheet of notes.
    with_data = [title for title in tables if title in headed or title in large] if headed else large
    if len(with_data) > 1:
        raise notes.error(f"several sheets could hold the data: {listed(with_data)}. Set `part` to one.")
    notes.warn(f"of the sheets {listed(titles)}, only {excerpt(with_data[0])} was read; `part` chooses")
    return with_data[0]


def _grid(sheet: "ReadOnlyWorksheet") -> Iterator[GridRow]:
    # The size that a sheet declares is often wrong, and openpyxl would cut or pad the rows to it.
    sheet.reset_dimensions()
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [_as_text(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        yield number, cells or [""]


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value.replace("_x000D_\n", "\n").replace("\r\n", "\n")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value)
