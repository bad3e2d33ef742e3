"""A record's word pieces, and the characters that each one covers."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedsim.base.errors import InputError
from fedsim.data.records import Record
from fedsim.data.tags import Span

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH_RECORDS = 512
# Their pieces take some tens of megabytes.
_RECENT_CHARACTERS = 1_000_000


@dataclass
class Pieces:
    """One text's word pieces, and the special tokens around them."""

    prefix: list[int]
    ids: list[int]
    suffix: list[int]
    starts: list[int]
    ends: list[int]
    words: list[int]

    def room(self, max_length: int) -> int:
        room = max_length - len(self.prefix) - len(self.suffix)
        if room < 1:
            raise InputError(f"max_length {max_length} leaves no room for text beside the special tokens.")
        return room

    def first(self, count: int) -> "Pieces":
        return Pieces(
            self.prefix,
            self.ids[:count],
            self.suffix,
            self.starts[:count],
            self.ends[:count],
            self.words[:count],
        )

    def ranges(self, spans: Iterable[Span]) -> list[Span]:
        """The pieces that each span of characters touches, once each. Mere white space touches none."""
        touched = {
            (bisect_right(self.ends, start), bisect_left(self.starts, end), kind)
            for start, end, kind in spans
        }
        return sorted(span for span in touched if span[0] < span[1])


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
    # split_special_tokens keeps a literal "[SEP]" in a record from becoming the real one.
    batch = tokenizer(texts, split_special_tokens=True, truncation=False, verbose=False)
    for encoding in batch.encodings:
        ids, offsets, words = encoding.ids, encoding.offsets, encoding.word_ids
        inner = [index for index, word in enumerate(words) if word is not None]
        start, end = (inner[0], inner[-1] + 1) if inner else (1, 1)
        yield Pieces(
            prefix=ids[:start],
            ids=ids[start:end],
            suffix=ids[end:],
            starts=[offset[0] for offset in offsets[start:end]],
            ends=[offset[1] for offset in offsets[start:end]],
            words=words[start:end],
        )
