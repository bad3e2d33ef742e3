"""From bytes on disk to text, in whichever encoding the file was saved."""

import codecs
import re
from pathlib import Path
from typing import NamedTuple

from fedsim.base.errors import InputError, suggest
from fedsim.data.limits import MAX_FILE_BYTES

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    ("\ufeff".encode("gb18030"), "gb18030"),
)
_SAMPLE_BYTES = 2**18
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_NON_ASCII_RUN = re.compile(r"[^\x00-\x7f]+")
_HANZI_INSIDE_WORD = re.compile("(?<=[A-Za-z])[\u4e00-\u9fff](?=[a-z])")
# What Mac Roman's apostrophe, closing quote and é look like in cp1252.
_MAC_ROMAN_TRACE = re.compile("(?<=[a-z])[ÕÓŽ]")


class Decoded(NamedTuple):
    text: str
    encoding: str


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, without a byte-order mark and with LF for every line break."""
    return decode(read_bytes(path), str(path), encoding).text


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


def decode(raw: bytes, name: str, encoding: str | None = None) -> Decoded:
    encoding = encoding or _detect(raw, name)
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
        raise _not_text(name)
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files joined end to end keep their marks at the start of a line.
    return Decoded(text.replace("\n\ufeff", "\n"), encoding)


def _not_text(name: str) -> InputError:
    return InputError(
        f"{name} does not look like text. Save it as CSV, xlsx, JSON or plain text; "
        "if it is text already, name its `encoding`."
    )


def _detect(raw: bytes, name: str) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    sample = raw[:_SAMPLE_BYTES]
    if b"\0" in sample and (encoding_by_zeros := _unmarked_utf16(sample)):
        return encoding_by_zeros
    try:
        raw.decode("utf-8")
    except UnicodeDecodeError as error:
        line_start = raw.rfind(b"\n", 0, error.start) + 1
        if b"\0" in sample:
            raise _not_text(name) from None
        # Damaged UTF-8 is reported as such: any other reading would garble all that is sound.
        if not _is_mostly_utf8(raw[max(0, line_start - _SAMPLE_BYTES) : error.start + _SAMPLE_BYTES]):
            return _legacy_encoding(raw[line_start : error.start + _SAMPLE_BYTES], name)
    return "utf-8"


def _unmarked_utf16(sample: bytes) -> str | None:
    """English shows by its ASCII. Chinese shows by its line breaks, which have a zero byte beside them."""
    for encoding in sorted(("utf-16-le", "utf-16-be"), key=lambda name: -_ascii_share(sample, name)):
        text = sample.decode(encoding, "replace")
        breaks = text.count("\n") + text.count("\r")
        has_breaks = breaks >= min(20, (sample.count(b"\n") + sample.count(b"\r") + 1) // 2) and breaks > 0
        is_other = text.count("\ufffd") > 1 or "\ufffd" not in sample[:-3].decode("utf-8", "replace")
        if _ascii_share(sample, encoding) > 0.4 or (has_breaks and not is_other):
            return encoding
    return None


def _ascii_share(sample: bytes, encoding: str) -> float:
    text = sample.decode(encoding, "replace")
    return sum("\t" <= char <= "~" for char in text) / len(text)


def _is_mostly_utf8(sample: bytes) -> bool:
    text = sample.decode("utf-8", "replace")
    bad = text.count("\ufffd")
    return sum(map(len, _NON_ASCII_RUN.findall(text))) - bad >= bad


def _legacy_encoding(sample: bytes, name: str) -> str:
    """Choose between the two that Windows uses for English and Chinese.

    General detectors often take a few accents in English text for a Baltic or Central European code
    page, so one is asked only when neither reading is plausible.
    """
    if _is_plausible_gb18030(sample):
        return "gb18030"
    if _is_plausible_cp1252(sample):
        return "cp1252"
    from charset_normalizer import from_bytes

    guess = from_bytes(sample).best()
    if guess and guess.encoding in ("gb18030", "gbk", "gb2312"):
        return "gb18030"
    raise InputError(
        f"{name} is not UTF-8, and its encoding is not certain. Save it as UTF-8, or set `encoding`"
        + (f" (it may be {guess.encoding})." if guess else ".")
    )


def _is_plausible_gb18030(sample: bytes) -> bool:
    try:
        text = codecs.getincrementaldecoder("gb18030")().decode(sample, final=len(sample) < _SAMPLE_BYTES)
    except UnicodeDecodeError:
        return False
    characters = "".join(_NON_ASCII_RUN.findall(text))
    everyday = sum(
        not "\u2e80" <= char <= "\uf8ff" or bool(char.encode("gb2312", "ignore")) for char in characters
    )
    return everyday - len(_HANZI_INSIDE_WORD.findall(text)) > 0.8 * len(characters)


def _is_plausible_cp1252(sample: bytes) -> bool:
    text = sample.decode("cp1252", "replace")
    runs = [len(run) for run in _NON_ASCII_RUN.findall(text)]
    odd = sum(run for run in runs if run > 3) + len(_MAC_ROMAN_TRACE.findall(text))
    return "\ufffd" not in text and odd <= 0.2 * sum(runs)
