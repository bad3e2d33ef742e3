"""A record's word pieces, and the characters that each one covers."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from fedsim.base.errors import InputError
from fedsim.data.tags import Span


@dataclass
class Pieces:
    """One record's word pieces, and the special tokens around them."""

    prefix: list[int]
    ids: list[int]
    suffix: list[int]
    starts: list[int]
    ends: list[int]
    # Each piece's word by its number, or None for what divides a pair.
    words: list[Any]
    # The places in `ids` of each text. The special tokens that divide a pair lie between them.
    texts: list[range]
    # Under a causal task, one for each of `all_ids`.
    has_loss: list[bool] = field(default_factory=list)

    @property
    def all_ids(self) -> list[int]:
        return self.prefix + self.ids + self.suffix

    def room(self, max_length: int) -> list[int]:
        """How many pieces of each text fit, as under the tokenizer's `longest_first`."""
        sizes = list(map(len, self.texts))
        room = max_length - len(self.all_ids) + sum(sizes)
        if room < len(sizes):
            raise InputError(f"max_length {max_length} leaves no room for text beside the special tokens.")
        if len(sizes) == 1 or sum(sizes) <= room:
            return [min(size, room) for size in sizes]
        shorter = min(*sizes, room // 2)
        return [shorter, room - shorter] if sizes[0] <= sizes[1] else [room - shorter, shorter]

    def first(self, counts: list[int]) -> "Pieces":
        first, *second = counts
        end, start = self.texts[0].stop, self.texts[-1].start
        rest = slice(end, start + second[0] if second else end)
        ids, starts, ends, words = (
            each[:first] + each[rest] for each in (self.ids, self.starts, self.ends, self.words)
        )
        texts = [range(first), *(range(len(ids) - size, len(ids)) for size in second)]
        before, inner = self.has_loss[: len(self.prefix)], self.has_loss[len(self.prefix) :]
        has_loss = before + inner[:first] + inner[rest] + inner[len(self.ids) :]
        return Pieces(self.prefix, ids, self.suffix, starts, ends, words, texts, has_loss)

    def ranges(self, spans: Iterable[Span], whole: "Pieces | None" = None) -> list[Span]:
        """The pieces that each span of characters touches, once each. Mere white space touches none.

        Given the `whole` that these were truncated from, a span that lost any piece is left out.
        """
        return sorted(
            {
                (own.start, own.stop, kind)
                for start, end, kind in spans
                if (own := self._touched(start, end))
                and len(own) == len((whole or self)._touched(start, end))
            }
        )

    def _touched(self, start: int, end: int) -> range:
        return range(bisect_right(self.ends, start), bisect_left(self.starts, end))
