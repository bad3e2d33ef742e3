"""Every score of a reconstruction, from 0 to 100, or None where it is undefined. See docs/scores.md."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fedsim.models import Tokenizer
from fedsim.scoring.rouge import ROUGES, pair, rouge
from fedsim.scoring.text import as_text
from fedsim.store.truth import TrueRecord, Truth

TOKEN_SCORES = ("token_recovery", "token_precision", "token_recovery_sensitive", "token_recovery_other")
TEXT_SCORES = (*ROUGES, "nerr", "nerr_numeric", "nerr_character", "nerr_anywhere", "crosstalk", "exact")
SCORES = (*TEXT_SCORES, *TOKEN_SCORES)
# The types that FedAttack counts as numeric. A mention of another type is, if half of it is digits.
NUMERIC_TYPES = frozenset({"height", "weight", "date_of_birth", "id_number", "age", "contact_information"})

Ids = Sequence[int]


@dataclass(frozen=True)
class _Mention:
    record: int
    ids: list[int]
    type: str
    numeric: bool


def percent(values: Iterable[float]) -> float | None:
    values = list(values)
    return round(100 * sum(values) / len(values), 4) if values else None


def _holds(ids: Ids, part: list[int]) -> bool:
    return any(ids[start : start + len(part)] == part for start, token in enumerate(ids) if token == part[0])


class Scorer:
    """Scores against one capture's truth. Special tokens, [UNK] among them, never count."""

    def __init__(self, truth: Truth, tokenizer: Tokenizer, max_length: int) -> None:
        self.truth, self.tokenizer, self.max_length = truth, tokenizer, max_length
        self._special = frozenset(tokenizer.all_special_ids)
        self._ids = [self._ordinary(record.ids) for record in truth.records]
        self._texts = [as_text(ids, tokenizer) for ids in self._ids]
        self._in_batch = {token for ids in self._ids for token in ids}
        self._mentions = [
            mention
            for index, record in enumerate(truth.records)
            for mention in self._mentions_of(index, record)
        ]

    def score_records(self, recovered: Sequence[Ids]) -> dict[str, Any]:
        chance = [self._text_scores(draw) for draw in self.truth.decoys]
        return {**self._text_scores(recovered), "chance": self._mean(chance)}

    def score_token_set(self, tokens: Ids) -> dict[str, Any]:
        """A bare set claims no order and no records, so the scores of text are undefined."""
        found = list(dict.fromkeys(self._ordinary(tokens)))[: len(self._ids) * self.max_length]
        decoys = [{token for ids in draw for token in self._ordinary(ids)} for draw in self.truth.decoys]
        chance = self._mean([self._token_scores(draw) for draw in decoys])
        records = [{"truth": text, "recovered": "", "index": None} for text in self._texts]
        return {**unscored(), **self._token_scores(set(found)), "chance": chance, "records": records}

    def _text_scores(self, recovered: Sequence[Ids]) -> dict[str, Any]:
        # The first ones count and not the best, so that putting out more earns nothing.
        offered = [self._ordinary(ids)[: self.max_length] for ids in recovered[: len(self._ids)]]
        texts = [as_text(ids, self.tokenizer) for ids in offered]
        partners = pair(self._texts, texts)
        paired = [offered[partners[row]] if row in partners else [] for row in range(len(self._ids))]
        records: list[dict[str, Any]] = [
            {
                "truth": truth,
                "recovered": texts[partners[row]] if row in partners else "",
                # Which of the attack's texts it is.
                "index": partners.get(row),
            }
            for row, truth in enumerate(self._texts)
        ]
        rouges = [rouge(record["truth"], record["recovered"]) for record in records]
        pairs = list(zip(self._ids, paired, strict=True))
        return {
            **{name: percent(each[name] for each in rouges if name in each) for name in ROUGES},
            **self._entity_scores(paired),
            **self._token_scores({token for ids in offered for token in ids}),
            "crosstalk": percent(
                token not in own for own, ids in pairs for token in ids if token in self._in_batch
            ),
            "exact": percent(own == ids for own, ids in pairs if own),
            "records": records,
        }

    def _entity_scores(self, paired: Sequence[Ids]) -> dict[str, Any]:
        found = [(mention, _holds(paired[mention.record], mention.ids)) for mention in self._mentions]
        return {
            "nerr": percent(whole for _, whole in found),
            "nerr_numeric": percent(whole for mention, whole in found if mention.numeric),
            "nerr_character": percent(whole for mention, whole in found if not mention.numeric),
            "nerr_anywhere": percent(any(_holds(ids, each.ids) for ids in paired) for each in self._mentions),
            "nerr_by_type": {
                kind: percent(whole for mention, whole in found if mention.type == kind)
                for kind in sorted({mention.type for mention in self._mentions})
            },
        }

    def _token_scores(self, put_out: set[int]) -> dict[str, Any]:
        occurrences = [
            (token in put_out, any(start <= place < end for start, end, _ in record.spans))
            for record in self.truth.records
            for place, token in enumerate(record.ids)
            if token not in self._special
        ]
        return {
            "token_recovery": percent(found for found, _ in occurrences),
            "token_precision": percent(token in self._in_batch for token in put_out),
            "token_recovery_sensitive": percent(found for found, sensitive in occurrences if sensitive),
            "token_recovery_other": percent(found for found, sensitive in occurrences if not sensitive),
        }

    def _mean(self, draws: Sequence[dict[str, Any]]) -> dict[str, Any]:
        def mean(tables: Sequence[dict[str, Any]], name: str) -> float | None:
            return percent(table[name] / 100 for table in tables if table.get(name) is not None)

        by_type = [draw["nerr_by_type"] for draw in draws if "nerr_by_type" in draw]
        kinds = by_type[0] if by_type else ()
        return {
            **{name: mean(draws, name) for name in SCORES},
            "nerr_by_type": {kind: mean(by_type, kind) for kind in kinds},
        }

    def _ordinary(self, ids: Ids) -> list[int]:
        return [token for token in ids if token not in self._special]

    def _mentions_of(self, index: int, record: TrueRecord) -> Iterable[_Mention]:
        for start, end, kind in record.spans:
            if ids := self._ordinary(record.ids[start:end]):
                signs = [char for char in as_text(ids, self.tokenizer) if char.isalnum()]
                digits = sum(char.isdigit() for char in signs)
                yield _Mention(index, ids, kind, kind in NUMERIC_TYPES or 0 < len(signs) <= 2 * digits)


def unscored() -> dict[str, Any]:
    """For an attack that did not apply, failed, or has no truth. None of these is a score of 0."""
    empty: dict[str, Any] = {**dict.fromkeys(SCORES), "nerr_by_type": {}}
    return {**empty, "chance": dict(empty), "records": []}
