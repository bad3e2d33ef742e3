"""Every score of a reconstruction, from 0 to 100, or None where it is undefined. See docs/scores.md."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from scipy.special import bdtrc

from fedsim.models import Tokenizer
from fedsim.models.text import as_text
from fedsim.scoring.marks import Locator, runs, token_kinds
from fedsim.scoring.rouge import ROUGES, pair, rouge
from fedsim.store.truth import TrueRecord, Truth

TOKEN_SCORES = ("token_recovery", "token_precision", "token_recovery_sensitive", "token_recovery_other")
TEXT_SCORES = (
    *ROUGES,
    "best_rougeL",
    "nerr",
    "nerr_numeric",
    "nerr_character",
    "nerr_anywhere",
    "crosstalk",
    "exact",
)
SCORES = (*TEXT_SCORES, *TOKEN_SCORES)
# The types that FedAttack counts as numeric. A mention of another type is, if half of it is digits.
NUMERIC_TYPES = frozenset({"height", "weight", "date_of_birth", "id_number", "age", "contact_information"})

# How often a token that no decoy holds is in the batch by luck: at least, and where decoys tell little.
_LEAST_LUCK, _USUAL_LUCK, _LUCK_WEIGHT = 0.02, 0.2, 5

Ids = Sequence[int]


@dataclass(frozen=True)
class _Mention:
    record: int
    ids: list[int]
    type: str
    numeric: bool
    # Its first token's place among the record's ordinary ones.
    place: int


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
        self._locator = Locator(tokenizer)
        self._in_batch = {token for ids in self._ids for token in ids}
        self._mentions = [
            mention
            for index, record in enumerate(truth.records)
            for mention in self._mentions_of(index, record)
        ]

    def score_records(self, recovered: Sequence[Ids]) -> dict[str, Any]:
        chance = [self._text_scores(draw) for draw in self.truth.decoys]
        scores, offered = self._text_scores(recovered), self._offered(recovered)
        pairs = self.paired_ids(recovered, scores["records"])
        self._mark_entities(scores["records"], lambda each: _holds(pairs[each.record][1], each.ids))
        for record, (own, ids) in zip(scores["records"], pairs, strict=True):
            ranges = self._locator.ranges(ids, record["recovered"])
            record["marks"] = runs(ranges, token_kinds(own, ids, self._in_batch))
        put_out = {token for ids in offered for token in ids}
        return {**scores, **self._evidence(put_out), "chance": self._mean(chance)}

    def paired_ids(
        self, recovered: Sequence[Ids], records: Sequence[dict[str, Any]]
    ) -> list[tuple[Ids, Ids]]:
        """Each record's tokens, and those of the reconstruction that `records` pairs it with."""
        offered, places = self._offered(recovered), [record["index"] for record in records]
        return [
            (own, [] if place is None else offered[place])
            for own, place in zip(self._ids, places, strict=True)
        ]

    def score_token_set(self, tokens: Ids) -> dict[str, Any]:
        """A bare set claims no order and no records, so the scores of text are undefined."""
        found = list(dict.fromkeys(self._ordinary(tokens)))[: len(self._ids) * self.max_length]
        decoys = [{token for ids in draw for token in self._ordinary(ids)} for draw in self.truth.decoys]
        chance = self._mean([self._token_scores(draw) for draw in decoys])
        records = [{"truth": text, "recovered": "", "index": None} for text in self._texts]
        put_out = set(found)
        self._mark_entities(records, lambda each: put_out.issuperset(each.ids))
        scores = {**self._token_scores(put_out), **self._evidence(put_out)}
        return {**unscored(), **scores, "chance": chance, "records": records}

    def _offered(self, recovered: Sequence[Ids]) -> list[list[int]]:
        # The first ones count and not the best, so that putting out more earns nothing.
        return [self._ordinary(ids)[: self.max_length] for ids in recovered[: len(self._ids)]]

    def _mark_entities(self, records: list[dict[str, Any]], is_found: Callable[[_Mention], bool]) -> None:
        ranges = [self._locator.ranges(ids, text) for ids, text in zip(self._ids, self._texts, strict=True)]
        for record in records:
            record["entities"] = []
        for each in self._mentions:
            own = ranges[each.record][each.place :][: len(each.ids)]
            records[each.record]["entities"].append([own[0][0], own[-1][1], each.type, is_found(each)])

    def _evidence(self, put_out: set[int]) -> dict[str, Any]:
        """Of the tokens that no decoy holds, are more right than if another batch had been put out?"""
        draws = [{token for ids in draw for token in self._ordinary(ids)} for draw in self.truth.decoys]
        seen = Counter(token for draw in draws for token in draw)
        lone = [token in self._in_batch for token, count in seen.items() if count == 1]
        rate = max(_LEAST_LUCK, (sum(lone) + _USUAL_LUCK * _LUCK_WEIGHT) / (len(lone) + _LUCK_WEIGHT))
        unseen = put_out - seen.keys()
        right = len(unseen & self._in_batch)
        telltale = {"right": right, "of": len(unseen), "p": float(bdtrc(right - 1, len(unseen), rate))}
        return {"telltale": telltale, "tokens": sum(len(record.ids) for record in self.truth.records)}

    def _text_scores(self, recovered: Sequence[Ids]) -> dict[str, Any]:
        offered = self._offered(recovered)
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
            "best_rougeL": max((percent([each["rougeL"]]) or 0.0 for each in rouges if each), default=None),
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
                numeric = kind in NUMERIC_TYPES or 0 < len(signs) <= 2 * digits
                yield _Mention(index, ids, kind, numeric, len(self._ordinary(record.ids[:start])))


def unscored() -> dict[str, Any]:
    """For an attack that did not apply, failed, or has no truth. None of these is a score of 0."""
    empty: dict[str, Any] = {**dict.fromkeys(SCORES), "nerr_by_type": {}}
    return {**empty, "chance": dict(empty), "records": [], "telltale": None, "tokens": None}
