"""What offsets count: characters as in Python, UTF-16 units as in browsers and Java, or UTF-8 bytes."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, permutations
from typing import get_args

from fedsim.data.mentions import Mention
from fedsim.data.notes import BadRecord, Notes, excerpt
from fedsim.data.offsets import splits_word
from fedsim.data.source import Unit

UNITS: tuple[Unit, ...] = get_args(Unit)
TAKES_TWO_UNITS = re.compile("[\U00010000-\U0010ffff]")
_HOW_TO_SETTLE = "Set `span.unit` to characters, utf-16 (as browsers count) or utf-8 (bytes)."
# One unit wins over another if the spans that fit it alone outnumber the other's this many times.
_MAJORITY = 10
_ENOUGH_SPANS = 1000
# A third of all offsets into Chinese text would do for bytes as well, so a few prove nothing.
_UNLIKELY_BY_CHANCE = 8


def to_characters(text: str, mentions: Sequence[Mention], unit: Unit, inclusive: bool) -> list[Mention]:
    if unit == "characters" or text.isascii():
        return list(mentions)
    starts = _character_starts(text, unit)
    return [_converted(mention, starts, unit, inclusive) for mention in mentions]


def _character_starts(text: str, unit: Unit) -> Sequence[int]:
    """The offset of each character, and of the text's end."""
    if unit == "utf-8":
        return list(accumulate((len(char.encode()) for char in text), initial=0))
    if unit == "utf-16" and TAKES_TWO_UNITS.search(text):
        return list(accumulate((1 + (char > "\uffff") for char in text), initial=0))
    return range(len(text) + 1)


def _converted(mention: Mention, starts: Sequence[int], unit: Unit, inclusive: bool) -> Mention:
    def position(offset: int) -> int:
        index = bisect_left(starts, offset)
        # A quote can still be looked for nearby.
        if not mention.quote and (index == len(starts) or starts[index] != offset):
            raise BadRecord(
                f"counted in {unit}, the offset {offset} lies inside a character or off the text."
            )
        return index

    if mention.start is None:
        return mention
    end = None if mention.end is None else position(mention.end + inclusive) - inclusive
    return mention._replace(start=position(mention.start), end=end)


def _fitting_span(
    text: str, mention: Mention, starts: Sequence[int], unit: Unit, inclusive: bool | None
) -> tuple[int, int] | None:
    """Where the mention lies in this unit, if it is its quote there or else whole words."""
    is_open = inclusive is None and (unit == "characters" or mention.quote)
    for extra in (False, True) if is_open else (bool(inclusive),):
        try:
            _, start, end, quote = _converted(mention, starts, unit, extra)
        except BadRecord:
            continue
        assert start is not None
        end = start + len(quote or "") if end is None else end + extra
        found = text[start:end]
        is_whole = found == found.strip() != "" and not (splits_word(text, start) or splits_word(text, end))
        if found == quote if quote else is_whole:
            return start, end
    return None


def find_unit(
    annotated: Iterable[tuple[int, str, Sequence[Mention]]], inclusive: bool | None, notes: Notes
) -> Unit:
    """The unit that the spans fit. It is an error if two would mark different text and nothing decides."""
    # For each pair of units: the spans that fit only the first, and one that would be marked differently.
    lead: Counter[tuple[Unit, Unit]] = Counter()
    disputes: dict[tuple[Unit, Unit], tuple[int, str]] = {}
    byte_offsets: set[int | None] = set()
    seen = 0
    for place, text, mentions in annotated:
        if not mentions or text.isascii() or (seen > _ENOUGH_SPANS and not TAKES_TWO_UNITS.search(text)):
            continue
        starts = {unit: _character_starts(text, unit) for unit in UNITS}
        for mention in (mention for mention in mentions if mention.start is not None):
            spans = {unit: _fitting_span(text, mention, starts[unit], unit, inclusive) for unit in UNITS}
            seen += spans["characters"] != spans["utf-8"]
            if spans["utf-8"] not in (None, spans["characters"]):
                byte_offsets |= {mention.start, mention.end}
            for one, other in permutations(UNITS, 2):
                if (span := spans[one]) and span != spans[other]:
                    lead[one, other] += spans[other] is None
                    if not mention.quote:
                        disputes.setdefault((one, other), (place, text[span[0] : span[1]]))

    def is_rival(other: Unit, unit: Unit) -> bool:
        if other == "utf-8" and not lead[other, unit] and len(byte_offsets) < _UNLIKELY_BY_CHANCE:
            return False
        return (other, unit) in disputes and lead[unit, other] <= _MAJORITY * lead[other, unit]

    unit = max(UNITS, key=lambda one: sum(lead[one, other] - lead[other, one] for other in UNITS))
    if rival := next((other for other in UNITS if is_rival(other, unit)), None):
        place, marked = disputes[rival, unit]
        raise notes.error(
            f"its offsets could count {unit} or {rival}, and only {rival} marks {excerpt(marked)}. "
            + _HOW_TO_SETTLE,
            place,
        )
    if unit != "characters":
        notes.warn(f"offsets were read as counting {unit}, since only so do they fit; `span.unit` settles it")
    return unit


def check_whole_words(
    annotated: Iterable[tuple[int, str, Sequence[Mention]]], inclusive: bool, is_settled: bool, notes: Notes
) -> None:
    """Spans that cut through words are off, if most do. A few may be meant so."""
    cut, total = [], 0
    for place, text, mentions in annotated:
        for _, start, end, quote in mentions:
            if start is not None and end is not None and not quote:
                total += 1
                if splits_word(text, start) or splits_word(text, end + inclusive):
                    cut.append((place, excerpt(text[start : end + inclusive]), text.isascii()))
    if 2 * len(cut) > total and not is_settled and (len(cut) > 2 or not cut[0][2]):
        raise notes.error(
            f"{len(cut):,} of its {total:,} spans cut through words, as {cut[0][1]} does. The offsets may "
            "count words, start from 1, include their end (`span.inclusive`), or belong to the text before "
            "an edit such as new line endings. If they are right, set `span.unit: characters`.",
            cut[0][0],
        )
    for place, example, _ in cut:
        notes.warn("a span cuts through a word", place, example)
