"""From bytes on disk to text, in whichever encoding the file was saved."""

import codecs
import io
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from fedsim.base import terminal
from fedsim.base.errors import InputError, suggest
from fedsim.data.limits import MAX_FILE_BYTES
from fedsim.data.notes import Notes

_SAMPLE_BYTES = 2**18
_SAMPLE_LINES = 1000
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_GB_CHARACTER = re.compile(rb"[\xa1-\xf7][\xa1-\xfe]|[\x81-\x84]\d[\x81-\xfe]\d")
_NON_ASCII = re.compile(r"[^\x00-\x7f]")
_NOT_TEXT = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as a plain xlsx or as CSV",
    b"%PDF-": "a PDF. Export its text",
    b"{\\rtf": "rich text (RTF). Save it as plain text",
    b"SQLite format 3": "a database. Export the table as CSV",
}


class Decoded(NamedTuple):
    text: str
    encoding: str
    # Where a legacy encoding was detected, which may be the wrong one: some text that would show it.
    doubtful: str

    def noted(self, notes: Notes, place: int | None = None) -> str:
        if self.doubtful:
            message = f"it is not UTF-8 and was read as {self.encoding}; set `encoding` if that is wrong"
            notes.warn(message, place, self.doubtful)
        return self.text


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, without a byte-order mark and with LF for every line break."""
    decoded = decode(read_bytes(path), str(path), encoding)
    if decoded.doubtful:
        terminal.warn(
            f"{path} was read as {decoded.encoding}, as in {decoded.doubtful}; if wrong, save it as UTF-8."
        )
    return decoded.text


def read_bytes(path: Path) -> bytes:
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist.{_similar_file(path)}")
        if not path.is_file():
            raise InputError(f"{path} is {'a folder, ' if path.is_dir() else ''}not a regular file.")
        check_size(str(path), path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def check_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{name} holds {size / 2**20:,.0f} MiB, over the limit of {MAX_FILE_BYTES // 2**20} MiB. "
            "An audit needs only a sample of it."
        )


def _similar_file(path: Path) -> str:
    if not path.parent.is_dir():
        return f" Nor does the folder {path.parent}."
    hint = suggest(path.name, (neighbour.name for neighbour in path.parent.iterdir()))
    return f" {hint}" if hint.startswith("Did you mean") else ""


def decode(raw: bytes, name: str, given: str | None = None) -> Decoded:
    for signature, description in _NOT_TEXT.items():
        if raw.startswith(signature):
            raise InputError(f"{name}: it is {description}.")
    encoding = given or _detect(raw, name)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name}, line {line}: byte 0x{raw[error.start]:02x} is not valid {encoding}. "
            "Save the whole file as UTF-8, or name the right `encoding`."
        ) from None
    except (LookupError, ValueError):
        raise InputError(
            f"There is no text encoding '{encoding}'. Set `encoding` to one such as utf-8, cp1252 or gb18030."
        ) from None
    sample = text[:_SAMPLE_BYTES]
    if len(_CONTROL.findall(sample)) > 2 + len(sample) // 50:
        raise _unreadable(name)
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    is_sure = given or encoding in ("utf-8", "utf-16", "utf-32")
    at = found.start() if not is_sure and (found := _NON_ASCII.search(text)) else 0
    doubtful = "" if is_sure else repr(text[max(at - 8, 0) : at + 12])
    # Files joined end to end keep their marks at the start of a line.
    return Decoded(text.replace("\n\ufeff", "\n"), encoding, doubtful)


def _unreadable(name: str) -> InputError:
    return InputError(
        f"{name} does not look like text in UTF-8, UTF-16, UTF-32, cp1252 or GB18030. "
        "Save it as UTF-8 text or as xlsx, or name its `encoding`."
    )


def _detect(raw: bytes, name: str) -> str:
    """Narrow the candidates first: charset_normalizer reads damaged UTF-8 as cp1252, "Éric" as GB18030."""
    # Give it the non-ASCII lines, since it samples its input and could miss a single accent.
    sample = b"".join(islice((line for line in io.BytesIO(raw) if not line.isascii()), _SAMPLE_LINES))
    valid = sample.decode("utf-8", "ignore")
    stray_bytes = len(sample) - len(valid.encode())
    if b"\0" in raw[:_SAMPLE_BYTES] or raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        sample, candidates, threshold = raw, ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"], 0.5
    elif raw.startswith(codecs.BOM_UTF8) or stray_bytes <= len(valid) - len(valid.encode("ascii", "ignore")):
        return "utf-8"
    elif 4 * len(_GB_CHARACTER.findall(sample)) >= stray_bytes:
        candidates, threshold = ["cp1252", "gb18030"], 0.5
    else:
        # The library's threshold would reject a short line such as "37°C".
        candidates, threshold = ["cp1252"], 2.0
    best = from_bytes(sample, cp_isolation=candidates, threshold=threshold, preemptive_behaviour=False).best()
    if best is None:
        raise _unreadable(name)
    return codecs.lookup(best.encoding).name
