"""A record's word pieces, and the characters that each one covers."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fedsim.base.errors import InputError
from fedsim.data.records import PAIR_SEPARATOR, Record
from fedsim.data.tags import Span

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH_RECORDS = 512
# Their pieces take some tens of megabytes.
_RECENT_CHARACTERS = 1_000_000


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
        return Pieces(self.prefix, ids, self.suffix, starts, ends, words, texts)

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


def tokenize(records: Sequence[Record], tokenizer: "PreTrainedTokenizerBase") -> Iterator[Pieces]:
    """Callers share the pieces, and must not change them."""
    recent = _recent(tokenizer.backend_tokenizer, len(tokenizer.added_tokens_decoder))
    for first in range(0, len(records), _BATCH_RECORDS):
        texts = [record.text for record in records[first : first + _BATCH_RECORDS]]
        known = {text: pieces for text in texts if (pieces := recent.get(text))}
        if new := [text for text in texts if text not in known]:
            known.update(zip(new, _split(new, tokenizer), strict=True))
            if sum(map(len, list(recent))) > _RECENT_CHARACTERS:
                recent.clear()
            recent.update(known)
        yield from map(known.__getitem__, texts)


@functools.lru_cache(maxsize=2)
def _recent(backend: object, added_tokens: int) -> dict[str, Pieces]:
    """By text. Every round reads the same records, which took a quarter of a small model's training."""
    return {}


def _split(texts: list[str], tokenizer: "PreTrainedTokenizerBase") -> Iterator[Pieces]:
    records = [Record(text).parts for text in texts]
    inputs: list[Any] = [parts if len(parts) == 2 else parts[0] for parts in records]
    # split_special_tokens keeps a literal "[SEP]" in a record from becoming the real one.
    batch = tokenizer(inputs, split_special_tokens=True, truncation=False, verbose=False)
    for parts, encoding in zip(records, batch.encodings, strict=True):
        ids, offsets, sides = encoding.ids, encoding.offsets, encoding.sequence_ids
        start, first, second = sides.index(0) if 0 in sides else 1, sides.count(0), sides.count(1)
        end = len(ids) - 1 if len(parts) == 2 else start + first
        # The second text's offsets count from its own start, and the divider covers no character.
        shift = len(parts[0]) + len(PAIR_SEPARATOR)
        offsets[start + first :] = [(left + shift, right + shift) for left, right in offsets[start + first :]]
        yield Pieces(
            prefix=ids[:start],
            ids=ids[start:end],
            suffix=ids[end:],
            starts=[offset[0] for offset in offsets[start:end]],
            ends=[offset[1] for offset in offsets[start:end]],
            words=encoding.word_ids[start:end],
            texts=[range(first), range(end - start - second, end - start)][: len(parts)],
        )
