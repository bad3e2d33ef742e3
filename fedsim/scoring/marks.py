"""Where in the true and the recovered text the entities and the tokens of each kind lie, in characters."""

import difflib
from collections.abc import Collection, Sequence

from fedsim.data.records import PAIR_DIVIDER
from fedsim.models import Tokenizer

Range = tuple[int, int]
# Decoding puts at most a space and a piece's prefix between tokens.
_LONGEST_GAP = 3


class Locator:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._pieces: dict[int, str] = {}

    def ranges(self, ids: Sequence[int], text: str) -> list[Range]:
        """Each token's place in the decoded text. A byte of a longer character gets an empty one."""
        found, cursor = [], 0
        for token in ids:
            if token not in self._pieces:
                self._pieces[token] = self.tokenizer.decode([token]).strip().removeprefix("##")
            piece = self._pieces[token]
            if text.startswith(PAIR_DIVIDER, cursor):
                cursor += len(PAIR_DIVIDER)
            start = text.find(piece, cursor, cursor + len(piece) + _LONGEST_GAP)
            found.append((cursor, cursor) if start < 0 else (start, start + len(piece)))
            cursor = found[-1][1]
        return found


def token_kinds(truth: Sequence[int], recovered: Sequence[int], batch: Collection[int]) -> list[str]:
    """`right`, `misplaced` within its record, from an `other` record of the batch, or `wrong`."""
    true_tokens = set(truth)
    kinds = [
        "misplaced" if token in true_tokens else "other" if token in batch else "wrong" for token in recovered
    ]
    for _, start, size in difflib.SequenceMatcher(
        None, truth, recovered, autojunk=False
    ).get_matching_blocks():
        kinds[start : start + size] = ["right"] * size
    return kinds


def runs(ranges: Sequence[Range], kinds: Sequence[str]) -> list[tuple[int, int, str]]:
    """(start, end, kind), with neighbours of one kind joined."""
    joined: list[tuple[int, int, str]] = []
    for (start, end), kind in zip(ranges, kinds, strict=True):
        joined.append((joined.pop()[0] if joined and joined[-1][2] == kind else start, end, kind))
    return joined
