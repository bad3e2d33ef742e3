"""A client's marked values: where they stand, and what a rewriting left of them."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fedsim.data.offsets import occurrences
from fedsim.data.records import PAIR_DIVIDER, PAIR_SEPARATOR, Record
from fedsim.data.tokenizing import tokenize
from fedsim.defense.rewriting import with_repeats
from fedsim.models import Tokenizer
from fedsim.models.text import HAN
from fedsim.store.truth import Identifier

Range = tuple[int, int]
_WORD = re.compile(rf"[{HAN}]|[^\W_{HAN}]+")


class Marks:
    """A name may be marked only where a note first has it, and come again in another window or note."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._by_person: dict[str, list[Record]] = defaultdict(list)
        self._marked: dict[tuple[str, Record], Record] = {}
        for record in records:
            self._by_person[record.person or record.id].append(record)

    def of(self, record: Record) -> Record:
        """The record, with every value marked that is marked in any of its person's records."""
        if (record.id, record) not in self._marked:
            own = self._by_person[record.person or record.id]
            self._marked |= {(each.id, each): new for each, new in zip(own, with_repeats(own), strict=True)}
        return self._marked[record.id, record]


def identifiers(record: Record, rewritten: Record, tokenizer: Tokenizer, max_length: int) -> list[Identifier]:
    """One for each marked span. A made-up value that happens to equal it is not taken for it."""
    kept = list(rewritten.text)
    for start, end, _ in rewritten.replaced:
        kept[start:end] = "\0" * (end - start)
    text = "".join(kept)
    (pieces,) = tokenize([rewritten], tokenizer)
    given, stretches = pieces.first(pieces.room(max_length)), list(_shared(record.text, text))
    found = []
    for start, end, kind in record.marked:
        value = record.text[start:end]
        parts = [
            (words[0][1][0], words[-1][1][1])
            for stretch in stretches
            if (words := [pair for pair in stretch if pair[0][0] < end and start < pair[0][1]])
        ]
        whole = occurrences(text, value)
        left = max(whole or parts, key=lambda each: each[1] - each[0], default=(0, 0))
        tokens = given.ranges([(*left, kind)], pieces) if whole or parts else []
        found.append(
            Identifier(
                type=kind,
                value=value.replace(PAIR_SEPARATOR, PAIR_DIVIDER),
                left=text[slice(*left)].replace(PAIR_SEPARATOR, PAIR_DIVIDER),
                is_whole=bool(occurrences(text[slice(*left)], value, whole_words=False)),
                ids=[token for first, last, _ in tokens for token in given.ids[first:last]],
            )
        )
    return found


def _shared(original: str, kept: str) -> Iterator[list[tuple[Range, Range]]]:
    """Runs of words that both texts have, with each word's place in both."""
    # A replaced stretch counts as a word, so that no run goes across it.
    before, after = list(_WORD.finditer(original)), list(re.finditer(f"\0+|{_WORD.pattern}", kept))
    old, new = ([match[0].casefold() for match in side] for side in (before, after))
    for first, second, size in difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks():
        yield [(before[first + step].span(), after[second + step].span()) for step in range(size)]
