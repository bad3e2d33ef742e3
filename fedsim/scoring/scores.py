"""Every score of a reconstruction, from 0 to 100, or None where it is undefined. See docs/scores.md."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedsim.data.records import PAIR_DIVIDER
from fedsim.decision.policy import POLICY
from fedsim.models import Tokenizer
from fedsim.models.text import as_text
from fedsim.scoring.marks import Locator, runs, token_kinds
from fedsim.scoring.rouge import ROUGES, pair, rouge
from fedsim.scoring.significance import significance
from fedsim.store.evidence import METRICS, Count, ScoredRecord, Scores, TextEvidence, WordEvidence
from fedsim.store.truth import TrueRecord, Truth, joined

# The types that FedAttack counts as numeric. A mention of another type is, if half of it is digits.
NUMERIC_TYPES = frozenset({"height", "weight", "date_of_birth", "id_number", "age", "contact_information"})

Ids = Sequence[int]


@dataclass(frozen=True)
class _Mention:
    record: int
    # `ids` has the pieces that the model was given, and `whole` any masked ones too.
    ids: list[int]
    whole: list[int]
    type: str
    numeric: bool
    # Its first token's place among the record's ordinary ones.
    place: int
    # Whether the model was not given it, since a defense had rewritten it.
    is_removed: bool


def percent(values: Iterable[float]) -> float | None:
    values = list(values)
    return round(100 * sum(values) / len(values), 4) if values else None


def holds(ids: Ids, part: list[int]) -> bool:
    return any(ids[start : start + len(part)] == part for start, token in enumerate(ids) if token == part[0])


class Scorer:
    """Scores against one capture's truth, a part a contributor. Special tokens and [UNK] never count."""

    def __init__(
        self, parts: Sequence[Truth], tokenizer: Tokenizer, max_length: int, only_missed: bool = False
    ) -> None:
        """With `only_missed`, a value that a rewriting removed never counts as exposed."""
        truth, self._only_missed = joined(parts), only_missed
        self.parts, self.truth, self.tokenizer, self.max_length = parts, truth, tokenizer, max_length
        self._special = frozenset(tokenizer.all_special_ids)
        self._ids = [self._ordinary(record.encoded().ids) for record in truth.records]
        self._texts = [as_text(record.encoded().ids, tokenizer) for record in truth.records]
        self._has_pairs = any(PAIR_DIVIDER in text for text in self._texts)
        self._locator = Locator(tokenizer)
        # A masked token is a label, which shows in the update as well.
        self._in_batch = {token for ids in self._ids for token in ids}
        self._in_batch.update(*(self._ordinary(record.ids) for record in truth.records))
        self._mentions = [
            mention
            for index, record in enumerate(truth.records)
            for mention in self._mentions_of(index, record)
        ]

    def score_records(self, recovered: Sequence[Ids], certified: Sequence[bool] = ()) -> TextEvidence:
        chance = [self._text_scores(draw)[0] for draw in self.truth.chance_batches]
        (scores, records), offered = self._text_scores(recovered), self._offered(recovered)
        pairs = self.paired_ids(recovered, records)
        for record, (true_ids, ids) in zip(records, pairs, strict=True):
            ranges = self._locator.ranges(ids, record.recovered)
            record.marks = runs(ranges, token_kinds(true_ids, ids, self._in_batch))
        put_out = {token for ids in offered for token in ids}
        claimed = [ids for ids, sure in zip(offered, certified, strict=False) if sure]
        found = significance(self.parts, offered, put_out, self._special).model_copy(
            update={
                "scores": scores,
                "chance": self._mean(chance),
                "records": records,
                "proven": any(claimed) and all(map(self._is_a_record, claimed)),
                "exposed_records": self._distinct((each.rougeL or 0) >= POLICY.readable for each in records),
                "exposed_spans": self._mark_entities(
                    records, lambda each: holds(pairs[each.record][1], each.ids)
                ),
            }
        )
        return TextEvidence(**dict(found), returned_records=len(recovered))

    def paired_ids(self, recovered: Sequence[Ids], records: Sequence[ScoredRecord]) -> list[tuple[Ids, Ids]]:
        """Each record's tokens, and those of the reconstruction that `records` pairs it with."""
        offered = self._offered(recovered)
        return [
            (true_ids, [] if record.index is None else offered[record.index])
            for true_ids, record in zip(self._ids, records, strict=True)
        ]

    def score_token_set(self, tokens: Ids, certified: bool = False) -> WordEvidence:
        """A bare set claims no order and no records, so the scores of text are undefined."""
        put_out = set(list(dict.fromkeys(self._ordinary(tokens)))[: len(self._ids) * self.max_length])
        chance = [
            {token for ids in draw for token in self._ordinary(ids)} for draw in self.truth.chance_batches
        ]
        records, scores = [ScoredRecord(truth=text) for text in self._texts], self._token_scores(put_out)
        return significance(self.parts, [], put_out, self._special).model_copy(
            update={
                "scores": Scores(**scores),
                "chance": self._mean([Scores(**self._token_scores(draw)) for draw in chance]),
                "records": records,
                "proven": certified and (scores["token_precision"] or 0) >= POLICY.confirming_precision,
                "exposed_records": self._distinct(map(put_out.issuperset, self._ids)),
                "exposed_spans": self._mark_entities(records, lambda each: put_out.issuperset(each.whole)),
            }
        )

    def _is_a_record(self, ids: list[int]) -> bool:
        """A language model's last token is no input, so an update may not show it."""
        return any(ids in (true_ids, true_ids[:-1]) for true_ids in self._ids)

    def _distinct(self, is_exposed: Iterable[bool]) -> Count:
        """A record that several steps used counts once, as exposed if any of its uses is."""
        keys = [(index, record.key) for index, part in enumerate(self.parts) for record in part.records]
        return Count(exposed=len(set(itertools.compress(keys, is_exposed))), of=len(set(keys)))

    def _offered(self, recovered: Sequence[Ids]) -> list[list[int]]:
        # The first ones count and not the best, so that putting out more earns nothing.
        return [self._ordinary(ids)[: self.max_length] for ids in recovered[: len(self._ids)]]

    def _mark_entities(
        self, records: list[ScoredRecord], is_found: Callable[[_Mention], bool]
    ) -> dict[str, Count]:
        """Returns the counts of distinct values. One is exposed if any of its mentions is."""
        ranges = [self._locator.ranges(ids, text) for ids, text in zip(self._ids, self._texts, strict=True)]
        values: dict[str, dict[tuple[int, ...], bool]] = defaultdict(lambda: defaultdict(bool))
        for mention in self._mentions:
            token_ranges, found = (
                ranges[mention.record][mention.place :][: len(mention.ids)],
                is_found(mention) and not (self._only_missed and mention.is_removed),
            )
            records[mention.record].entities.append(
                (token_ranges[0][0], token_ranges[-1][1], mention.type, found)
            )
            values[mention.type][tuple(mention.whole)] |= found
        return {
            kind: Count(exposed=sum(by_value.values()), of=len(by_value))
            for kind, by_value in sorted(values.items())
        }

    def _text_scores(self, recovered: Sequence[Ids]) -> tuple[Scores, list[ScoredRecord]]:
        offered = self._offered(recovered)
        texts = [self._as_text(ids, len(kept)) for ids, kept in zip(recovered, offered, strict=False)]
        partners = pair(self._texts, texts)
        records = [
            ScoredRecord(
                truth=truth,
                recovered=texts[partners[row]] if row in partners else "",
                index=partners.get(row),
            )
            for row, truth in enumerate(self._texts)
        ]
        rouges, pairs = (
            [rouge(record.truth, record.recovered) for record in records],
            self.paired_ids(recovered, records),
        )
        for record, record_rouge in zip(records, rouges, strict=True):
            record.rougeL = percent([record_rouge["rougeL"]] if record_rouge else [])
        scores: dict[str, Any] = {
            **{name: percent(each[name] for each in rouges if name in each) for name in ROUGES},
            "best_rougeL": max(
                (record.rougeL for record in records if record.rougeL is not None), default=None
            ),
            **_scores_by_part(records),
            **self._entity_scores([ids for _, ids in pairs]),
            **self._token_scores({token for ids in offered for token in ids}),
            "crosstalk": percent(
                token not in true_ids for true_ids, ids in pairs for token in ids if token in self._in_batch
            ),
            "exact": percent(true_ids == ids for true_ids, ids in pairs if true_ids),
        }
        return Scores(**scores), records

    def _as_text(self, ids: Ids, count: int) -> str:
        """Its first `count` ordinary tokens. Among pairs, it shows where the attack divides them."""
        ordinary = [place for place, token in enumerate(ids) if token not in self._special][:count]
        if self._has_pairs and ordinary:
            return as_text(ids[: ordinary[-1] + 1], self.tokenizer)
        return as_text([ids[place] for place in ordinary], self.tokenizer)

    def _entity_scores(self, paired: Sequence[Ids]) -> dict[str, Any]:
        found = [(mention, holds(paired[mention.record], mention.ids)) for mention in self._mentions]
        return {
            "nerr": percent(whole for _, whole in found),
            "nerr_numeric": percent(whole for mention, whole in found if mention.numeric),
            "nerr_character": percent(whole for mention, whole in found if not mention.numeric),
            "nerr_anywhere": percent(any(holds(ids, each.ids) for ids in paired) for each in self._mentions),
            "nerr_by_type": {
                kind: percent(whole for mention, whole in found if mention.type == kind)
                for kind in sorted({mention.type for mention in self._mentions})
            },
        }

    def _token_scores(self, put_out: set[int]) -> dict[str, Any]:
        def recovered(tokens: list[int]) -> float | None:
            return percent(map(put_out.__contains__, tokens))

        other, sensitive = self._occurrences
        return {
            "token_recovery": recovered(other + sensitive),
            "token_precision": percent(token in self._in_batch for token in put_out),
            "token_recovery_sensitive": recovered(sensitive),
            "token_recovery_other": recovered(other),
        }

    @cached_property
    def _occurrences(self) -> tuple[list[int], list[int]]:
        """The batch's tokens outside sensitive spans, and those inside."""
        found: tuple[list[int], list[int]] = [], []
        for record in self.truth.records:
            inside = {place for start, end, _ in record.spans for place in range(start, end)}
            for place, token in enumerate(record.ids):
                if token not in self._special:
                    found[place in inside].append(token)
        return found

    def _mean(self, draws: Sequence[Scores]) -> Scores:
        def mean(values: Iterable[float | None]) -> Any:
            return percent(value / 100 for value in values if value is not None)

        kinds = draws[0].nerr_by_type if draws else ()
        return Scores(
            **{name: mean(getattr(draw, name) for draw in draws) for name in METRICS},
            nerr_by_type={kind: mean(draw.nerr_by_type[kind] for draw in draws) for kind in kinds},
        )

    def _ordinary(self, ids: Ids) -> list[int]:
        return [token for token in ids if token not in self._special]

    def _mentions_of(self, index: int, record: TrueRecord) -> Iterable[_Mention]:
        given = record.encoded().ids
        for start, end, kind in record.spans:
            if ids := self._ordinary(given[start:end]):
                signs = [char for char in as_text(ids, self.tokenizer) if char.isalnum()]
                digits = sum(char.isdigit() for char in signs)
                numeric = kind in NUMERIC_TYPES or 0 < len(signs) <= 2 * digits
                whole, place = self._ordinary(record.ids[start:end]), len(self._ordinary(given[:start]))
                is_removed = record.identifiers is not None and not any(
                    each.is_whole and whole and holds(self._ordinary(each.ids), whole)
                    for each in record.identifiers
                )
                yield _Mention(index, ids, whole, kind, numeric, place, is_removed)


def _scores_by_part(records: Sequence[ScoredRecord]) -> dict[str, float | None]:
    """A reconstruction that is not divided in two stands whole against both texts of its pair."""
    sides: list[list[float]] = [[], []]
    for record in (each for each in records if PAIR_DIVIDER in each.truth):
        recovered = record.recovered.split(PAIR_DIVIDER, 1)
        for side, truth, text in zip(sides, record.truth.split(PAIR_DIVIDER, 1), recovered * 2, strict=False):
            side += [score for name, score in rouge(truth, text).items() if name == "rougeL"]
    return dict(zip(("rougeL_first", "rougeL_second"), map(percent, sides), strict=True))
