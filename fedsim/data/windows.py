"""Records that are longer than `max_length`: cut into windows of one person, or truncated."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, pairwise
from typing import TYPE_CHECKING

from fedsim.base.errors import InputError
from fedsim.data.encoding import coverage_warnings, measure_coverage, share
from fedsim.data.pieces import Pieces
from fedsim.data.records import ASSISTANT, PAIR_SEPARATOR, Entity, Record
from fedsim.data.tokenizing import tokenize
from fedsim.data.turns import writes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

# The characters of a record that one window holds: a range for each of its texts.
Ranges = list[tuple[int, int]]
# The default `max_length`. A lower one is set on purpose, so the loss is judged at this length at least.
_USUAL_LENGTH, _MOST_LOST = 256, 0.25
# Not after a title or an initial, such as "Dr." or "A.".
_SENTENCE_END = re.compile(r"(?<=[^\sA-Z]{2}[.!?])\s|(?<=[。！？])|[^\S\n]*\n")
_GAP = re.compile(r"\s|(?<=[\s。！？；，、：])")


def check_lengths(
    name: str,
    records: Sequence[Record],
    tokenizer: "Tokenizer",
    max_length: int,
    long_text: str | None,
    longest_input: int = 0,
) -> list[str]:
    """Warnings of what the model never sees. `longest_input` is what it could take, where that is known."""
    remedy = " `long_text: windows` trains on all of the text."
    if max_length < longest_input:
        remedy += f" `max_length` may go up to {longest_input}."
    if long_text is None:
        long = measure_coverage(records, tokenizer, length := max(max_length, _USUAL_LENGTH))
        if long.truncated_tokens > _MOST_LOST * long.tokens:
            raise InputError(
                f"{name}: {share(long.truncated_tokens, long.tokens)} of the text lies beyond a record's "
                f"first {length} tokens, so choose: `long_text: truncate` leaves the rest out.{remedy}"
            )
    warnings = coverage_warnings(
        name, records, tokenizer, max_length, "" if long_text == "windows" else remedy
    )
    return warnings + (_without_answers(name, records, tokenizer, max_length) if writes(tokenizer) else [])


def _without_answers(
    name: str, records: Sequence[Record], tokenizer: "Tokenizer", max_length: int
) -> list[str]:
    """A record without a loss is never learnt, so the audit would look safer than it is."""
    kept = (pieces.first(pieces.room(max_length)) for pieces in tokenize(records, tokenizer))
    if not (count := sum(not any(pieces.has_loss) for pieces in kept)):
        return []
    fault = (
        f"{name}: {count:,} of {len(records):,} records have no turn of the `{ASSISTANT}` within max_length"
    )
    if count == len(records):
        raise InputError(f"{fault}. Rename the roles, raise max_length, or drop `answers_only`.")
    return [f"{fault}. Under `answers_only` nothing is learnt from them, so they cannot leak."]


def as_windows(records: Sequence[Record], tokenizer: "Tokenizer", max_length: int) -> list[Record]:
    """Each long record gives way to its windows, in order. They keep its labels and its person."""
    found, cuts = [], cut_up(records, tokenizer, max_length)
    for place, (record, cut) in enumerate(zip(records, cuts, strict=True), 1):
        whole = record.id or str(place)
        for number, (_, window) in enumerate(cut, 1):
            own = replace(window, id=f"{whole}.{number}", person=record.person or whole, window_of=whole)
            found.append(record if window == record else own)
    return found


def cut_up(
    records: Sequence[Record], tokenizer: "Tokenizer", max_length: int
) -> Iterator[list[tuple[Ranges, Record]]]:
    """Each record's windows, and where they lie in it. One that fits is its own window."""
    for record, pieces in zip(records, tokenize(records, tokenizer), strict=True):
        rooms = pieces.room(max_length)
        # A window may take more pieces on its own than it did within the text.
        for spare in range(max(1, *rooms)):
            cut = _ranges(record, pieces, [max(1, min(room, max(rooms) - spare)) for room in rooms])
            windows = [_window(record, ranges) for ranges in cut]
            if all(len(each.all_ids) <= max_length for each in tokenize(windows, tokenizer)):
                break
        yield list(zip(cut, windows, strict=True))


def _ranges(record: Record, pieces: Pieces, rooms: list[int]) -> list[Ranges]:
    """Of a pair, the text with fewer windows is repeated beside those of the other."""
    sides, start = [], 0
    for text, places, room in zip(record.parts, pieces.texts, rooms, strict=True):
        cuts = pairwise([start, *_cuts(record, pieces, places, room), start + len(text)])
        sides.append([each for each in cuts if record.text[slice(*each)].strip()] or [(start, start)])
        start += len(text) + len(PAIR_SEPARATOR)
    return [ranges for _, *ranges in zip(range(max(map(len, sides))), *map(cycle, sides), strict=False)]


def _cuts(record: Record, pieces: Pieces, places: range, room: int) -> Iterator[int]:
    """Where to cut one text into about equal windows: outside spans, and after a sentence or else a word.

    Spans rarely cross a sentence's end, so a copy without them, such as a candidate, is cut alike.
    """
    spans = pieces.ranges(record.entities + record.sensitive)
    inside = {place for start, end, _ in spans for place in range(start + 1, end)}

    def merit(place: int) -> tuple[bool, ...]:
        at = pieces.ends[place - 1]
        return (
            # Several pieces may share one character.
            pieces.starts[place] >= at,
            place not in inside,
            2 * (place - start) >= room and bool(_SENTENCE_END.match(record.text, at)),
            bool(_GAP.match(record.text, at)),
            pieces.words[place] != pieces.words[place - 1],
        )

    start = places.start
    while (left := places.stop - start) > room:
        even = start + left / math.ceil(left / room)
        nearest = sorted(range(start + 1, start + room + 1), key=lambda place: abs(place - even))
        start = next((place for place in nearest if all(merit(place))), None) or max(nearest, key=merit)
        yield pieces.ends[start - 1]


def _window(record: Record, ranges: Ranges) -> Record:
    def moved(spans: Sequence[Entity]) -> Iterator[Entity]:
        offset = 0
        for first, last in ranges:
            for start, end, kind in spans:
                if start < last and end > first:
                    yield Entity(max(start, first) - first + offset, min(end, last) - first + offset, kind)
            offset += last - first + len(PAIR_SEPARATOR)

    text = PAIR_SEPARATOR.join(record.text[start:end] for start, end in ranges)
    entities, sensitive, turns = (
        tuple(moved(each)) for each in (record.entities, record.sensitive, record.turns)
    )
    return replace(record, text=text, entities=entities, sensitive=sensitive, turns=turns)
