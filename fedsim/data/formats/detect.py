"""Which format a source is in, judged by its content and never by its extension."""

import gzip
import io
import os
import re
import zlib

from fedsim.data.formats import (
    blocks,
    conll,
    delimited,
    fhir,
    folder,
    json_records,
    lines,
    standoff,
    unsupported,
    workbook,
)
from fedsim.data.formats.rows import Rows
from fedsim.data.limits import MAX_FILE_BYTES
from fedsim.data.notes import BadRecord, Notes
from fedsim.data.source import DataSource, local_path
from fedsim.data.text import decode, read_bytes
from fedsim.data.values import is_labels_only

_SAVED_DATASET = ("dataset_dict.json", "state.json")
_CODE_FENCE = re.compile(r"\s*```[\w-]*[ \t]*(?=\n)")
_MARKUP = re.compile(r"\s*<(?:\?xml|!doctype|!--|html|([\w:.-]+)[\s>](?s:.*)</\1>\s*\Z)", re.IGNORECASE)


def read_rows(source: DataSource, notes: Notes) -> Rows:
    path = local_path(source.path)
    # Unlike Path.is_file, isfile does not raise on a name that is too long or a folder that is closed.
    if source.is_on_hub or any(os.path.isfile(path / name) for name in _SAVED_DATASET):  # noqa: PTH113
        from fedsim.data.formats.arrow import read_dataset

        return read_dataset(source, notes)
    if os.path.isdir(path):  # noqa: PTH112
        if unusable := [
            key for key in ("format", "delimiter", "header", "part") if getattr(source, key) is not None
        ]:
            raise notes.error(f"`{unusable[0]}` is for one file, and this is a folder.")
        return folder.read(path, source, notes)
    raw = read_bytes(path)
    if raw.startswith(b"\x1f\x8b"):
        raw = _unpacked(raw, notes)
    if raw.startswith(b"PK\x03\x04"):
        return workbook.read(raw, source, notes)
    if source.part:
        raise notes.error("`part` names a sheet or a split, and this file has neither.")
    if raw.startswith(b"PAR1\x15"):
        from fedsim.data.formats.arrow import read_parquet

        return read_parquet(raw, source, notes)
    decoded, had_crlf = decode(raw, notes.name, source.encoding), b"\r" in raw
    del raw
    rows = _read_text(_without_code_fence(decoded.noted(notes), notes), source, notes)
    rows.encoding, rows.had_crlf = decoded.encoding, had_crlf and not rows.is_verbatim
    return rows


def _unpacked(raw: bytes, notes: Notes) -> bytes:
    try:
        unpacked = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise notes.error(f"it is a damaged gzip file: {error}.") from None
    if len(unpacked) > MAX_FILE_BYTES:
        raise notes.error(
            f"it unpacks to over the limit of {MAX_FILE_BYTES >> 20} MiB. An audit needs only a sample."
        )
    if unpacked[257:262] == b"ustar":
        raise notes.error("it is a tar archive. Name one of the files in it.")
    return unpacked


def _read_text(text: str, source: DataSource, notes: Notes) -> Rows:
    if not text or text.isspace():
        raise notes.error("it is empty.")
    if not source.format and conll.has_marks(text):
        source = source.model_copy(update={"format": "conll"})
    wanted = source.format
    if wanted == "lines":
        return lines.read(text, notes)
    if not wanted and _MARKUP.match(text):
        return _read_xml(text, source, notes)
    if not wanted and blocks.has_markers(text):
        return blocks.read(text, notes)
    if wanted == "json" or (not wanted and not source.delimiter and json_records.is_json(text)):
        rows = json_records.read(text, source, notes)
        # `text` may name a field that is no attachment.
        return (
            fhir.read(rows) if not source.text and any("resourceType" in row for row in rows.items) else rows
        )
    if wanted != "table" and (tagged := conll.read_text(text, source, notes)):
        return tagged
    if wanted != "table":
        unsupported.refuse(text, unsupported.LAYOUTS, notes)
    if wanted == "conll":
        raise notes.error("no column holds tags such as O, B-PER or I-PER beside a column of tokens.")
    if table := delimited.read(text, source, notes):
        return table
    unsupported.refuse(text, unsupported.MARKUP, notes)
    rows = lines.read(text, notes)
    if is_labels_only([row["text"] for row in rows.items[:300]]):
        raise notes.error(
            "it holds labels or numbers, and no text. If these are its texts, set `format: lines`."
        )
    return rows


def _read_xml(text: str, source: DataSource, notes: Notes) -> Rows:
    notes.unit, rows = "record", Rows("i2b2", notes)
    try:
        for place, row in enumerate(standoff.i2b2_rows(text, source), 1):
            rows.add(place, row)
    except BadRecord as problem:
        raise notes.error(str(problem)) from None
    rows.defaults = {"text": "text", "label": "label" if any("label" in row for row in rows.items) else False}
    return rows


def _without_code_fence(text: str, notes: Notes) -> str:
    opening = _CODE_FENCE.match(text)
    if not opening or not text.rstrip().endswith("\n```"):
        return text
    notes.remark("The Markdown code fence around the file was ignored.")
    return "\n" * opening[0].count("\n") + text.rstrip()[opening.end() : -3]
