"""Single values as spreadsheets and exports write them, and what a column of them looks like."""

import ast
import base64
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from fedsim.data.limits import MAX_RECORD_CHARACTERS

# What a cell or a JSON field holds.
Value = str | int | float | list[Any] | dict[Any, Any] | None

HANZI = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?")
_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,18})(?:\.0+|,00?|(?:\.0+)?[eE]\+?0+)?")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|(?:DIV/0|NULL|NUM|REF|VALUE)!|NAME\?)")
_NESTED_START = re.compile(r"""\s*(?:\[\s*[\[{("'\]\d]|\{\s*["'}])""")


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value == [] or value == {}


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def as_integer(value: object) -> int | None:
    """3, 3.0, "3" and "3.0" are all 3."""
    if type(value) is int:
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    match = isinstance(value, str) and _WHOLE_NUMBER.fullmatch(value.strip())
    return int(match[1]) if match else None


def as_name(value: object) -> str | None:
    """A label, type or other short value in one spelling, or None if there is no value."""
    return None if is_blank(value) else _spelling(str(value))


@lru_cache(maxsize=4096)
def _spelling(text: str) -> str | None:
    name = unicodedata.normalize("NFC", " ".join(text.split()))
    if name.lower() in ("true", "false"):
        return name.lower()
    if name.lower() == "nan" or _SPREADSHEET_ERROR.fullmatch(name):
        return None
    number = as_integer(name)
    # A leading zero makes a code, not a number.
    if number is None or (len(name) > 1 and name[0] == "0" and name.isdigit()):
        return name.encode(errors="replace").decode()
    return str(number)


def unpacked(value: Value) -> Value:
    """The list or object that a cell spells out in JSON or Python's notation, or else the value itself."""
    if not isinstance(value, str) or len(value) > MAX_RECORD_CHARACTERS or not _NESTED_START.match(value):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def word_count(text: str) -> float:
    """Roughly, in a way that compares between languages: two Chinese characters make a word."""
    rest, hanzi = HANZI.subn(" ", text[:5000])
    return hanzi / 2 + len(rest.split())


def mean_word_count(texts: Sequence[str]) -> float:
    return sum(map(word_count, texts)) / max(len(texts), 1)


def is_categorical(values: Sequence[str]) -> bool:
    """Whether the values are short and recur, as labels do."""
    return len(set(values)) <= 0.7 * len(values) and mean_word_count(values) <= 5


def is_labels_only(values: Sequence[str]) -> bool:
    """Whether the values are numbers, or a word or two that recur."""
    are_numbers = all(is_number(value.strip()) for value in values[1:] or values)
    return are_numbers or (is_categorical(values[1:] or values) and mean_word_count(values) <= 2)


def is_base64(text: str) -> bool:
    """Whether the text is words or a document in base64."""
    if " " in text:
        return False
    try:
        raw = base64.b64decode("".join(text.rpartition("base64,")[2].split()), validate=True)
        return raw.startswith((b"%PDF-", b"PK\x03\x04")) or (len(raw) > 8 and word_count(raw.decode()) > 1)
    except ValueError:
        return False
