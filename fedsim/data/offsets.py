"""Locating mentions in the text: checking offsets against quotes, and finding values that have none."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle, islice

from fedsim.data.mentions import Mention
from fedsim.data.notes import BadRecord, Notes, excerpt
from fedsim.data.records import Entity
from fedsim.data.tags import UNTYPED

_LOOK_ALIKES = str.maketrans("‘’“”–—\u0130", "''\"\"--i")
# White space, and what takes no space at all: soft hyphens and zero-width characters.
_VISIBLE = re.compile(r"[^\s\xad\u200b-\u200f\u2060\ufeff]")


@lru_cache(maxsize=8)
def _fold(text: str) -> str:
    """Text to compare: without case, typographic quotes or white space."""
    return "".join(_VISIBLE.findall(text)).translate(_LOOK_ALIKES).lower().replace("ς", "σ")


@lru_cache(maxsize=1)
def _visible_positions(text: str) -> list[int]:
    return [match.start() for match in _VISIBLE.finditer(text)]


def splits_word(text: str, position: int) -> bool:
    """Always false in scripts without spaces between words, such as Chinese."""
    pair = text[position - 1 : position + 1] if position > 0 else ""
    if len(pair) < 2 or max(pair) >= "\u2e80":
        return False
    return pair.isalnum() or all(unicodedata.category(char)[0] in "LMN" for char in pair)


def occurrences(text: str, value: str, whole_words: bool = True) -> list[tuple[int, int]]:
    folded, wanted, spans = _fold(text), _fold(value), []
    at = folded.find(wanted) if wanted else -1
    while at >= 0:
        positions = _visible_positions(text)
        start, end = positions[at], positions[at + len(wanted) - 1] + 1
        if whole_words and (splits_word(text, start) or splits_word(text, end)):
            at = folded.find(wanted, at + 1)
        else:
            spans.append((start, end))
            at = folded.find(wanted, at + len(wanted))
    return spans


def locate(
    text: str, mentions: Sequence[Mention], notes: Notes, place: int
) -> tuple[list[Entity], list[Entity]]:
    """One entity for each mention, and the further occurrences of values that came without offsets."""
    entities, values = [], []
    for kind, start, end, quote in mentions:
        if start is None:
            values.append((kind or UNTYPED, quote or ""))
        elif quote:
            if span := _check_quote(text, start, end, quote, notes, place):
                entities.append(Entity(*span, kind or UNTYPED))
        elif end is not None:
            check_bounds(start, end, len(text), "characters")
            entities.append(Entity(start, end, kind or UNTYPED))
    return entities, _place_values(text, values, entities, notes, place) if values else []


def check_bounds(start: int, end: int, length: int, unit: str) -> None:
    if start == end:
        raise BadRecord(
            f"the span {start}-{end} is empty; if ends are inclusive, set `span.inclusive: true`."
        )
    if not 0 <= start < end <= length:
        raise BadRecord(f"the span {start}-{end} does not lie within the text's {length} {unit}.")


def _check_quote(
    text: str, start: int, end: int | None, quote: str, notes: Notes, place: int
) -> tuple[int, int] | None:
    end = start + len(quote) if end is None else end
    if 0 <= start < end <= len(text):
        found = text[start:end]
        # Label Studio spells out the line breaks in its quotes.
        if quote in (found, found.replace("\n", "\\n")):
            return start, end
        if _fold(found) == _fold(quote):
            example = f"{excerpt(quote)} for {excerpt(found)}"
            notes.warn(
                "a quoted mention differs from the text in case, quotes or spaces only", place, example
            )
            return start, end
    example = f"{excerpt(quote)} at {start}"
    spans = occurrences(text, quote, whole_words=False)
    if not spans:
        notes.warn("a quoted mention is not in the text, and was left out", place, example)
        return None
    notes.warn("offsets miss the quoted mention, and were moved to its nearest occurrence", place, example)
    return min(spans, key=lambda span: abs(span[0] - start))


def _place_values(
    text: str, values: list[tuple[str, str]], entities: list[Entity], notes: Notes, place: int
) -> list[Entity]:
    """Add each value to `entities`, and return its repeats. Long ones go first: they may hold others."""
    taken = bytearray(len(text))
    repeats: dict[tuple[int, int], str] = {}
    for (kind, value), count in sorted(Counter(values).items(), key=lambda item: -len(item[0][1])):
        spans = occurrences(text, value) or occurrences(text, value, whole_words=False)
        if not spans:
            notes.warn("a listed value is not in the text, and was left out", place, excerpt(value))
            continue
        free = [(start, end) for start, end in spans if not any(taken[start:end])]
        exact_first = sorted(free or spans, key=lambda span: text[span[0] : span[1]] != value)
        for start, end in islice(cycle(exact_first), count):
            if text[start:end] != value.strip():
                example = f"{excerpt(value)} for {excerpt(text[start:end])}"
                notes.warn(
                    "a listed value differs from the text in case, quotes or spaces only", place, example
                )
            entities.append(Entity(start, end, kind))
            taken[start:end] = b"\1" * (end - start)
        repeats.update(dict.fromkeys(free, kind))
    return [Entity(start, end, kind) for (start, end), kind in repeats.items() if not any(taken[start:end])]
