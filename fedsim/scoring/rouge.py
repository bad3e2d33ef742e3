"""ROUGE, and pairing reconstructions with records."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import regex
from rouge_score.rouge_scorer import RougeScorer
from scipy.optimize import linear_sum_assignment

from fedsim.models.text import HAN

# The fewest words for which each is defined.
ROUGES = {"rouge1": 1, "rouge2": 2, "rougeL": 1}


# Combining marks belong to their word: in many scripts they are its vowels.
_WORD = regex.compile(rf"[{HAN}]|[[\p{{L}}\p{{N}}]--[{HAN}]][[\p{{L}}\p{{N}}\p{{M}}]--[{HAN}]]*", regex.V1)


def words(text: str) -> list[str]:
    """Words of any script, and Chinese by character. rouge-score's own tokenizer keeps only ASCII."""
    return _WORD.findall(unicodedata.normalize("NFC", text.lower()))


class _Words:
    tokenize = staticmethod(words)


_scorer = RougeScorer(list(ROUGES), tokenizer=_Words())


def rouge(truth: str, recovered: str) -> dict[str, float]:
    """The F-scores that are defined for this truth, from 0 to 1."""
    scores, length = _scorer.score(truth, recovered), len(words(truth))
    return {name: scores[name].fmeasure for name, fewest in ROUGES.items() if length >= fewest}


def common_subsequences(first: Sequence[object], others: Sequence[Sequence[object]]) -> list[int]:
    """The longest one's length with each, by the bit-vector method of Crochemore et al. (2001)."""
    places: dict[object, int] = {}
    for place, item in enumerate(first):
        places[item] = places.get(item, 0) | 1 << place
    lengths, full = [], (1 << len(first)) - 1
    for second in others:
        row = full
        for mask in filter(None, map(places.get, second)):
            matches = row & mask
            row = ((row + matches) | (row - matches)) & full
        lengths.append(len(first) - row.bit_count())
    return lengths


def pair(truths: Sequence[str], recovered: Sequence[str]) -> dict[int, int]:
    """One to one, with the highest total ROUGE-L. Maps a record's index to its reconstruction's."""
    table = np.zeros((len(truths), len(recovered)))
    split = [words(text) for text in recovered]
    for row, truth in enumerate(truths):
        true_words = words(truth)
        # Records that differ only in punctuation tie on words, and equal text settles that.
        table[row] = [
            2 * common / max(1, len(true_words) + len(other)) + 1e-6 * (truth == text)
            for common, other, text in zip(
                common_subsequences(true_words, split), split, recovered, strict=True
            )
        ]
    rows, columns = linear_sum_assignment(table, maximize=True)
    return dict(zip(rows.tolist(), columns.tolist(), strict=True))
