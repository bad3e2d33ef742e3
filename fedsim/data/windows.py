"""Records that are longer than `max_length`: cut into windows of one person, or truncated."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, pairwise
from typing import TYPE_CHECKING, Literal

from fedsim.base.errors import InputError
from fedsim.data.encoding import coverage_warnings, measure_coverage, share
from fedsim.data.pieces import Pieces, tokenize
from fedsim.data.records import PAIR_SEPARATOR, Entity, Record

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

LongText = Literal["windows", "truncate"] | None
# The default `max_length`. A lower one is set on purpose, so the loss is judged at this length at least.
_USUAL_LENGTH, _MOST_LOST = 256, 0.25
_CHINESE_STOPS = "。！？；，、："


def fit_records(
    name: str,
    records: Sequence[Record],
    tokenizer: "Tokenizer",
    max_length: int,
    long_text: LongText,
    longest_input: int = 0,
) -> tuple[list[Record], list[str]]:
    """The records to train on, and warnings. `longest_input` is what the model takes, where that is known."""
    remedy = " `long_text: windows` trains on all of the text."
    if max_length < longest_input:
        remedy += f" `max_length` may go up to {longest_input}."
    if long_text == "windows":
        records, remedy = as_windows(records, tokenizer, max_length), ""
    elif long_text is None:
        long = measure_coverage(records, tokenizer, length := max(max_length, _USUAL_LENGTH))
        if long.truncated_tokens > _MOST_LOST * long.tokens:
            raise InputError(
                f"{name}: {share(long.truncated_tokens, long.tokens)} of the text lies beyond a record's "
                f"first {length} tokens, so choose: `long_text: truncate` leaves the rest out.{remedy}"
            )
    return list(records), coverage_warnings(name, records, tokenizer, max_length, remedy)


def as_windows(records: Sequence[Record], tokenizer: "Tokenizer", max_length: int) -> list[Record]:
    """Each long record gives way to its windows, in order. They keep its labels and its person."""
    found = []
    for place, (record, pieces) in enumerate(zip(records, tokenize(records, tokenizer), strict=True), 1):
        if len(pieces.all_ids) <= max_length:
            found.append(record)
            continue
        # A window may take more pieces on its own than it did within the text.
        rooms = pieces.room(max_length)
        for spare in range(max(rooms)):
            windows = _windows(record, pieces, [max(1, min(room, max(rooms) - spare)) for room in rooms])
            if all(len(each.all_ids) <= max_length for each in tokenize(windows, tokenizer)):
                break
        whole = record.id or str(place)
        found += [
            replace(window, id=f"{whole}.{number}", person=record.person or whole, window_of=whole)
            for number, window in enumerate(windows, 1)
        ]
    return found


def _windows(record: Record, pieces: Pieces, rooms: list[int]) -> list[Record]:
    """Of a pair, the text with fewer windows is repeated beside those of the other."""
    sides, start = [], 0
    for text, places, room in zip(record.parts, pieces.texts, rooms, strict=True):
        cuts = [start, *_cuts(record, pieces, places, room), start + len(text)]
        sides.append(
            [each for each in pairwise(cuts) if record.text[slice(*each)].strip()] or [(start, start)]
        )
        start += len(text) + len(PAIR_SEPARATOR)
    return [
        replace(
            record,
            text=PAIR_SEPARATOR.join(record.text[start:end] for start, end in stretches),
            entities=tuple(_moved(record.entities, stretches)),
            sensitive=tuple(_moved(record.sensitive, stretches)),
        )
        for _, *stretches in zip(range(max(map(len, sides))), *map(cycle, sides), strict=False)
    ]


def _cuts(record: Record, pieces: Pieces, places: range, room: int) -> Iterator[int]:
    """Where to cut one text into about equal windows: outside spans and between words, where it can be."""
    spans = pieces.ranges(record.entities + record.sensitive)
    inside = {place for start, end, _ in spans for place in range(start + 1, end)}

    def merit(place: int) -> tuple[bool, ...]:
        before, after = record.text[(at := pieces.ends[place - 1]) - 1 : at], record.text[at : at + 1]
        is_gap = before.isspace() or after.isspace() or before in _CHINESE_STOPS
        # Several pieces may share one character.
        return (
            pieces.starts[place] >= at,
            place not in inside,
            is_gap,
            pieces.words[place] != pieces.words[place - 1],
        )

    start = places.start
    while (left := places.stop - start) > room:
        even = start + left / math.ceil(left / room)
        start = max(
            sorted(range(start + 1, start + room + 1), key=lambda place: abs(place - even)), key=merit
        )
        yield pieces.ends[start - 1]


def _moved(spans: Sequence[Entity], stretches: list[tuple[int, int]]) -> Iterator[Entity]:
    offset = 0
    for first, last in stretches:
        for start, end, kind in spans:
            if start < last and end > first:
                yield Entity(max(start, first) - first + offset, min(end, last) - first + offset, kind)
        offset += last - first + len(PAIR_SEPARATOR)
