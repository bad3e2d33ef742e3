"""A folder with one note a file: text, text beside brat's .ann, or i2b2's XML."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fedsim.base.errors import InputError
from fedsim.data.formats import standoff
from fedsim.data.formats.rows import Row, Rows
from fedsim.data.limits import MAX_RECORD_CHARACTERS
from fedsim.data.notes import BadRecord, Notes, excerpt
from fedsim.data.source import DataSource
from fedsim.data.text import check_size, decode, read_bytes

# What systems, editors and brat put beside the notes.
CLUTTER = re.compile(r"(?i)[.~].*|__macosx|thumbs\.db|desktop\.ini|.*\.conf")
_ABOUT_THE_FOLDER = ("readme", "license", "licence")
_SUFFIXES = (".txt", ".text", "", ".xml", ".ann")
_SPLITS = ("train", "training", "dev", "val", "valid", "validation", "test", "testing")
# i2b2 2014 names a file by its patient and the note's number.
_PATIENT_AND_NOTE = re.compile(r"(\d{3,4})-\d\d\.xml")


def read(folder: Path, source: DataSource, notes: Notes) -> Rows:
    notes.unit, rows, files = "file", Rows("folder", notes), _find(folder, notes)
    annotations = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".ann"}
    # i2b2 2012 repeats each note of 1.xml in 1.xml.txt.
    copies = {
        path.with_suffix(end) for path in files if path.suffix == ".xml" for end in (".txt", ".xml.txt")
    }
    files = [path for path in files if path.suffix.lower() != ".ann" and path not in copies]
    if alone := annotations.keys() - {path.with_suffix("") for path in files}:
        files += sorted(annotations[stem] for stem in alone)
    if all(path.stem.lower() in _SPLITS for path in files):
        raise notes.error("it is a folder without a .txt or .xml file for each note. Name one of its files.")
    notes.files = [str(path.relative_to(folder)) for path in files]
    # A data set's own splits are joined, and divided anew by person. Among other names, they are classes.
    is_split = all(Path(name).parts[0].lower() in _SPLITS for name in notes.files if Path(name).parent.name)
    for place, path in enumerate(files, 1):
        above = path.relative_to(folder).parts[is_split:-1]
        columns = {"file": path.stem, **dict(zip(("folder", "subfolder"), above, strict=False))}
        if named := _PATIENT_AND_NOTE.fullmatch(path.name):
            columns["patient"] = named[1]
        try:
            for row in _rows_of(path, annotations, source, notes, place):
                rows.add(place, row | columns)
        except BadRecord as problem:
            notes.reject(str(problem), place)
    _set_defaults(rows, source)
    return rows


def _find(folder: Path, notes: Notes) -> list[Path]:
    """In one order on every system. Their size is checked before any is read."""

    def refuse(error: OSError) -> None:
        raise notes.error(f"{error.filename} cannot be read: {error.strerror}.")

    found, size = [], 0
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not CLUTTER.fullmatch(name)]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for path in (Path(parent, name) for name in (*names, *links) if not CLUTTER.fullmatch(name)):
            is_about = path.parent == folder and path.stem.lower() in _ABOUT_THE_FOLDER
            if path.suffix.lower() in _SUFFIXES and path.is_file() and not is_about:
                check_size(notes.name, size := size + path.stat().st_size)
                found.append(path)
            else:
                notes.warn("what is no note in a .txt or .xml file was left out", example=excerpt(path.name))
    return sorted(found, key=lambda path: unicodedata.normalize("NFC", path.as_posix()))


def _rows_of(
    path: Path, annotations: dict[Path, Path], source: DataSource, notes: Notes, place: int
) -> Iterator[Row]:
    def text_of(file: Path) -> str:
        try:
            name = "its text" if file == path else "its .ann file"
            return decode(read_bytes(file), name, source.encoding).noted(notes, place)
        except InputError as error:
            raise BadRecord(str(error)) from None

    if path.suffix.lower() == ".ann":
        raise BadRecord("it has no .txt file of the same name beside it.")
    if path.suffix.lower() == ".xml":
        yield from standoff.i2b2_rows(text_of(path), source)
    elif path.stat().st_size > 4 * MAX_RECORD_CHARACTERS:
        raise BadRecord(f"it is over the limit of {MAX_RECORD_CHARACTERS:,} characters for one record.")
    elif marks := annotations.get(path.with_suffix("")):
        yield standoff.brat_row(text_of(path), text_of(marks), source)
    else:
        if annotations:
            notes.warn("a text has no .ann file, and was read as having no entities", place)
        yield {"text": text_of(path)}


def _set_defaults(rows: Rows, source: DataSource) -> None:
    columns = {name for row in rows.items for name in row}
    rows.defaults = {"text": "text", "label": "label" if "label" in columns else False}
    if "patient" in columns:
        rows.defaults["person"] = "patient"
    if columns & {"label", "folder", "subfolder"} == {"folder"} and "folder" not in source.named_columns:
        rows.defaults["label"] = "folder"
        if source.label is None:
            rows.notes.warn(
                "subfolders were taken for labels; set `label: folder`, or `person: folder` for people"
            )
