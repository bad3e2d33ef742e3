"""How a file's offsets count: in which unit, how much for a line break, and whether ends are inclusive."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, product
from typing import NamedTuple, get_args

from fedsim.data.mentions import Mention
from fedsim.data.notes import BadRecord, Notes, excerpt
from fedsim.data.offsets import splits_word
from fedsim.data.source import SpanFields, Unit

# Characters that common tools count differently: CR, and those that take two UTF-16 units.
COUNTED_DIFFERENTLY = re.compile("[\r\U00010000-\U0010ffff]")
# A convention is ruled out if the spans that fit only its rival outnumber its own this many times.
_MAJORITY = 10
_SAMPLE_SPANS = 1000
# A span may stop short of a plural's s on purpose, so one or two do not show that ends are inclusive.
_LEAST_INCLUSIVE_SPANS = 3
# A third of all offsets into Chinese text are valid byte offsets too, so a few prove nothing.
_LEAST_BYTE_SPANS = 4

# Each record's place, text and mentions.
Annotated = Sequence[tuple[int, str, Sequence[Mention]]]
Range = tuple[int, int]


class Convention(NamedTuple):
    """The fields are keys of `span`, and the defaults are Python's way to count."""

    unit: Unit = "characters"
    # None: as many as the text has, so two for CRLF and one for LF.
    line_break: int | None = None
    inclusive: bool = False

    def to_characters(self, text: str, mention: Mention) -> Mention:
        """The mention with offsets that slice `text`."""
        if mention.start is None or self == _PYTHON:
            return mention
        starts = _character_starts(text, self.unit, self.line_break)

        def position(offset: int) -> int:
            index = bisect_left(starts, offset)
            # A quote can still be looked for nearby.
            if not mention.quote and (index == len(starts) or starts[index] != offset):
                raise BadRecord(
                    f"counted in {self.unit}, the offset {offset} lies inside a character or off the text."
                )
            return index

        end = None if mention.end is None else position(mention.end + self.inclusive)
        return mention._replace(start=position(mention.start), end=end)

    def fit(self, text: str, mention: Mention) -> Range | None:
        """Where the mention lies, if it matches its quote there or, without one, is whole words."""
        try:
            _, start, end, quote = self.to_characters(text, mention)
        except BadRecord:
            return None
        assert start is not None
        end = start + len(quote or "") if end is None else end
        found = text[start:end]
        is_whole = found == found.strip() != "" and not (splits_word(text, start) or splits_word(text, end))
        return (start, end) if end <= len(text) and (found == quote if quote else is_whole) else None

    def settings(self, other: "Convention") -> str:
        """The keys that choose this convention over `other`."""
        values = (self.unit, self.line_break or 3 - (other.line_break or 1), str(self.inclusive).lower())
        keys = zip(self._fields, values, self, other, strict=True)
        return " and ".join(f"`span.{key}: {value}`" for key, value, own, others in keys if own != others)


_PYTHON = Convention()


@lru_cache(maxsize=16)
def _character_starts(text: str, unit: Unit, line_break: int | None) -> Sequence[int]:
    """The offset of each character, and of the text's end."""
    if unit == "utf-8" and not text.isascii():
        widths = [len(char.encode()) for char in text]
    elif (unit == "utf-16" and COUNTED_DIFFERENTLY.search(text)) or (line_break and "\n" in text):
        widths = [1 + (unit == "utf-16" and char > "\uffff") for char in text]
    else:
        return range(len(text) + 1)
    if line_break:
        for match in re.finditer("\r?\n", text):
            widths[match.start()] = 0
            widths[match.end() - 1] = line_break
    return list(accumulate(widths, initial=0))


def find_convention(annotated: Annotated, span: SpanFields, had_crlf: bool, notes: Notes) -> Convention:
    """The convention that the spans fit. It is an error if another fits too and marks other text.

    `had_crlf` says that reading the file turned CRLF into LF, so the offsets may count either.
    """
    units = [span.unit] if span.unit else get_args(Unit)
    line_breaks = [span.line_break] if span.line_break else [None, 1, 2]
    ends = [False, True] if span.inclusive is None else [span.inclusive]
    conventions = [Convention(unit, size, end) for end, unit, size in product(ends, units, line_breaks)]
    sample = list(_sample(annotated))
    fits = {each: [each.fit(text, mention) for _, text, mention in sample] for each in conventions}
    best = min(conventions, key=lambda each: fits[each].count(None))
    for other in conventions:
        ahead = behind = 0
        disputed: dict[Range, tuple[int, str]] = {}
        for (place, text, mention), ours, theirs in zip(sample, fits[best], fits[other], strict=True):
            ahead += ours is not None and theirs is None
            behind += ours is None and theirs is not None
            if theirs and theirs != ours and not mention.quote:
                disputed.setdefault(theirs, (place, text[slice(*theirs)]))
        # Rare conventions need a span that only they fit. Chinese would fit them all.
        is_as_likely = (
            other.inclusive <= best.inclusive
            and (other.unit != "utf-8" or best.unit == "utf-8" or len(disputed) >= _LEAST_BYTE_SPANS)
            and (other.line_break != 2 or best.line_break == 2 or had_crlf)
        )
        if disputed and ahead <= _MAJORITY * behind and (behind or is_as_likely):
            place, marked = next(iter(disputed.values()))
            raise notes.error(
                f"its offsets can be counted in two ways. Set {best.settings(other)}, or "
                f"{other.settings(best)}, which marks {excerpt(marked)}.",
                place,
            )
        is_unquoted = not any(mention.quote for _, _, mention in sample)
        if other == best._replace(inclusive=False) != best and is_unquoted and ahead < _LEAST_INCLUSIVE_SPANS:
            raise notes.error("a span stops one character short of a word's end. Set `span.inclusive`.")
    if best != conventions[0]:
        notes.warn(f"offsets were read as under {best.settings(conventions[0])}, since only so do they fit")
    return best


def _sample(annotated: Annotated) -> Iterator[tuple[int, str, Mention]]:
    """The first spans in each kind of text, since only some kinds tell conventions apart."""
    counts: Counter[tuple[bool, ...]] = Counter()
    for place, text, mentions in annotated:
        kind = (text.isascii(), "\n" in text, "\r" in text, not text.isascii() and max(text) > "\uffff")
        if counts[kind] < _SAMPLE_SPANS:
            located = [(place, text, mention) for mention in mentions if mention.start is not None]
            counts[kind] += len(located)
            yield from located


def check_whole_words(annotated: Annotated, span: SpanFields, notes: Notes) -> None:
    """Refuse a file in which most spans cut through words, unless `span` says how to count."""
    cut, total = [], 0
    for place, text, mentions in annotated:
        for _, start, end, quote in mentions:
            if start is not None and end is not None and not quote:
                total += 1
                if splits_word(text, start) or splits_word(text, end):
                    cut.append((place, excerpt(text[start:end])))
    if 2 * len(cut) > total and (span.unit, span.line_break, span.inclusive) == (None, None, None):
        raise notes.error(
            f"{len(cut):,} of its {total:,} spans cut through words, as {cut[0][1]} does. The offsets may "
            "count words, start from 1, or belong to the text before an edit. If they are right, set "
            "`span.unit: characters`.",
            cut[0][0],
        )
    for place, example in cut:
        notes.warn("a span cuts through a word", place, example)
