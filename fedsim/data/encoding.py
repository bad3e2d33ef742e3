"""Records as a model sees them: word pieces, with labels and spans aligned to them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedsim.base.errors import InputError
from fedsim.data.records import Record, Task
from fedsim.data.tags import Span, outermost, tags_from_spans

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# PyTorch's cross-entropy skips this label.
IGNORED = -100
_BATCH_RECORDS = 512


@dataclass
class Encoded:
    ids: list[int]
    # One label for classification. For NER one for each id, IGNORED except on a word's first piece.
    labels: list[int]
    # Ranges of `ids`, end exclusive, of every entity and sensitive span that truncation left whole.
    spans: list[tuple[int, int, str]]


@dataclass
class Coverage:
    """How much of some records reaches the model. Special tokens are not counted."""

    records: int = 0
    truncated_records: int = 0
    tokens: int = 0
    truncated_tokens: int = 0
    unknown_tokens: int = 0
    spans: int = 0
    truncated_spans: int = 0
    spans_with_unknown: int = 0


@dataclass
class _Pieces:
    """One text's word pieces before truncation, and the special tokens around them."""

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

    def ranges(self, spans: Iterable[Span]) -> list[Span]:
        """The pieces that each span of characters touches, once each. Mere white space touches none."""
        touched = {
            (bisect_right(self.ends, start), bisect_left(self.starts, end), kind)
            for start, end, kind in spans
        }
        return sorted(span for span in touched if span[0] < span[1])


def encode(
    records: Sequence[Record],
    tokenizer: "PreTrainedTokenizerBase",
    *,
    task: Task,
    labels: Sequence[str],
    max_length: int,
) -> list[Encoded]:
    label_ids: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
    encoded = []
    for record, pieces in zip(records, _tokenize(records, tokenizer), strict=True):
        room, shift = pieces.room(max_length), len(pieces.prefix)
        if task == "classification":
            targets = [label_ids[record.label]]
        else:
            tags = [label_ids[tag] if tag else IGNORED for tag in _piece_tags(record, pieces)[:room]]
            targets = [IGNORED] * shift + tags + [IGNORED] * len(pieces.suffix)
        spans = [
            (start + shift, end + shift, kind)
            for start, end, kind in pieces.ranges(record.entities + record.sensitive)
            if end <= room
        ]
        encoded.append(Encoded(pieces.prefix + pieces.ids[:room] + pieces.suffix, targets, spans))
    return encoded


def _piece_tags(record: Record, pieces: _Pieces) -> list[str | None]:
    """A tag on each word's first piece. A word that two entities share goes to the first."""
    words = pieces.words
    firsts = [index for index, word in enumerate(words) if index == 0 or word != words[index - 1]]
    word_spans: list[Span] = []
    for start, end, kind in pieces.ranges(outermost(record.entities)):
        first_free = word_spans[-1][1] if word_spans else 0
        first, last = max(bisect_right(firsts, start) - 1, first_free), bisect_left(firsts, end)
        if first < last:
            word_spans.append((first, last, kind))
    tags: list[str | None] = [None] * len(words)
    for index, tag in zip(firsts, tags_from_spans(word_spans, len(firsts)), strict=True):
        tags[index] = tag
    return tags


def _tokenize(records: Sequence[Record], tokenizer: "PreTrainedTokenizerBase") -> Iterator[_Pieces]:
    for first in range(0, len(records), _BATCH_RECORDS):
        texts = [record.text for record in records[first : first + _BATCH_RECORDS]]
        # split_special_tokens keeps a literal "[SEP]" in a record from becoming the real one.
        batch = tokenizer(texts, split_special_tokens=True, truncation=False, verbose=False)
        for encoding in batch.encodings:
            ids, offsets, words = encoding.ids, encoding.offsets, encoding.word_ids
            inner = [index for index, word in enumerate(words) if word is not None]
            start, end = (inner[0], inner[-1] + 1) if inner else (1, 1)
            yield _Pieces(
                prefix=ids[:start],
                ids=ids[start:end],
                suffix=ids[end:],
                starts=[offset[0] for offset in offsets[start:end]],
                ends=[offset[1] for offset in offsets[start:end]],
                words=words[start:end],
            )


def measure_coverage(
    records: Sequence[Record], tokenizer: "PreTrainedTokenizerBase", max_length: int
) -> Coverage:
    coverage = Coverage(records=len(records))
    unknown = tokenizer.unk_token_id
    for record, pieces in zip(records, _tokenize(records, tokenizer), strict=True):
        room = pieces.room(max_length)
        coverage.tokens += len(pieces.ids)
        coverage.truncated_records += len(pieces.ids) > room
        coverage.truncated_tokens += max(0, len(pieces.ids) - room)
        coverage.unknown_tokens += pieces.ids.count(unknown)
        for start, end, _ in pieces.ranges(record.entities + record.sensitive):
            coverage.spans += 1
            coverage.truncated_spans += end > room
            coverage.spans_with_unknown += unknown in pieces.ids[start:end]
    return coverage


def coverage_warnings(
    name: str, records: Sequence[Record], tokenizer: "PreTrainedTokenizerBase", max_length: int
) -> list[str]:
    """Text that never reaches the model cannot leak from it, so the audit would look safer than it is."""
    coverage = measure_coverage(records, tokenizer, max_length)
    warnings = []
    if coverage.truncated_records:
        spans = f" and {coverage.truncated_spans:,} of the entities" if coverage.truncated_spans else ""
        warnings.append(
            f"{name}: {coverage.truncated_records:,} of {coverage.records:,} records are truncated at "
            f"max_length {max_length}, which leaves {share(coverage.truncated_tokens, coverage.tokens)} of "
            f"the tokens{spans} out of the audit. Raise `max_length` to cover more."
        )
    if coverage.unknown_tokens:
        spans = f", in {coverage.spans_with_unknown:,} of the entities" if coverage.spans_with_unknown else ""
        warnings.append(
            f"{name}: {coverage.unknown_tokens:,} of {coverage.tokens:,} tokens "
            f"({share(coverage.unknown_tokens, coverage.tokens)}) become {tokenizer.unk_token}{spans}. "
            "No attack can recover those. If they are many, check that `model` and `language` suit the text."
        )
    return warnings


def share(part: int, whole: int) -> str:
    fraction = part / max(whole, 1)
    return "under 0.1%" if 0 < fraction < 0.001 else f"{fraction:.1%}"
