"""Named entities, as an IOB2 tag on each word's first piece."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence

from fedsim.data.pieces import Pieces
from fedsim.data.records import Record
from fedsim.data.tags import Span, outermost, spans_from_tags, tags_from_spans
from fedsim.data.tasks._base import Task, cross_entropy


class Ner(Task):
    head = "TokenClassification"
    adapter_type = "TOKEN_CLS"
    learns_from = "entities"
    per_token = True
    losses = staticmethod(cross_entropy)
    metric = "f1"

    def targets(self, record: Record, pieces: Pieces, label_ids: Mapping[str, int]) -> list[int | None]:
        tags = [*[None] * len(pieces.prefix), *_piece_tags(record, pieces), *[None] * len(pieces.suffix)]
        return [label_ids[tag] if tag else None for tag in tags]

    def answers(self, targets: Sequence[int], labels: Sequence[str]) -> set[object]:
        """Whole entities."""
        return set(spans_from_tags([labels[target] for target in targets]))


def _piece_tags(record: Record, pieces: Pieces) -> list[str | None]:
    """A tag on each word's first piece. A word that two entities share goes to the first."""
    words = pieces.words
    firsts = [
        index
        for index, word in enumerate(words)
        if word is not None and (index == 0 or word != words[index - 1])
    ]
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
