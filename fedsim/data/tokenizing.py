"""From records to their word pieces."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fedsim.data.pieces import Pieces
from fedsim.data.records import PAIR_SEPARATOR, Record
from fedsim.data.turns import as_written, writes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH_RECORDS = 512
# Their pieces take some tens of megabytes.
_RECENT_CHARACTERS = 1_000_000


def tokenize(records: Sequence[Record], tokenizer: "PreTrainedTokenizerBase") -> Iterator[Pieces]:
    """Callers share the pieces, and must not change them."""
    if writes(tokenizer):
        yield from (as_written(record, tokenizer) for record in records)
        return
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
        start, first, second = (
            sides.index(0) if 0 in sides else min(1, len(ids)),
            sides.count(0),
            sides.count(1),
        )
        # A decoder's tokenizer puts no token after a pair.
        end = len(ids) - (sides[-1:] == [None]) if len(parts) == 2 else start + first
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
