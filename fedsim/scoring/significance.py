"""Whether recovered text or tokens fit the true batch better than the client's other records."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from scipy.special import bdtrc

from fedsim.decision.policy import POLICY
from fedsim.scoring.permutation import Stratum, has_few_batches, p_value
from fedsim.scoring.rouge import common_subsequences
from fedsim.store.evidence import UniqueTokens, WordEvidence
from fedsim.store.truth import Truth

# Raised to this power, a few records that came back whole outweigh many that share a template.
_POWER = 8

Ids = tuple[int, ...]


def significance(
    truths: Sequence[Truth], texts: Sequence[Sequence[int]], put_out: set[int], special: Collection[int]
) -> WordEvidence:
    """How unusual an output is, without its scores. `truths` has one entry a contributor."""
    sides = [_batch_and_others(truth, special) for truth in truths]
    holders = Counter(token for batch, others in sides for ids in (*batch, *others) for token in set(ids))

    def scores(ids: Ids) -> list[float]:
        shared = common_subsequences(ids, texts)
        pairs = zip(shared, texts, strict=True)
        rouge = max((2 * common / max(1, len(ids) + len(text)) for common, text in pairs), default=0.0)
        weights = {token: 1 / holders[token] for token in ids}
        found = sum(weight for token, weight in weights.items() if token in put_out)
        return [rouge, rouge**_POWER, found / (sum(weights.values()) or 1)]

    strata = [
        Stratum(np.array([scores(ids) for ids in (*batch, *others)]), len(batch)) for batch, others in sides
    ]
    in_batch, elsewhere = ({ids for side in sides for ids in side[part]} for part in (0, 1))
    return WordEvidence(
        p_value=p_value(strata),
        few_records=has_few_batches(strata, [len({*batch, *others}) for batch, others in sides]),
        unique_tokens=_unique_tokens(put_out, in_batch, elsewhere),
        above_noise=any(ids and ids in in_batch for ids in map(tuple, texts)),
    )


def _batch_and_others(truth: Truth, special: Collection[int]) -> tuple[list[Ids], list[Ids]]:
    """A record that several epochs used counts once, and a text that the data repeats as often as it does."""

    def ordinary(ids: Sequence[int]) -> Ids:
        return tuple(token for token in ids if token not in special)

    batch = {record.key: record.ids for record in truth.records}
    return list(map(ordinary, batch.values())), [ordinary(record.ids) for record in truth.others]


def _unique_tokens(put_out: set[int], batch: set[Ids], others: set[Ids]) -> UniqueTokens:
    in_batch = {token for ids in batch for token in ids}
    seen = Counter(token for ids in others for token in set(ids))
    lone = [token in in_batch for token, count in seen.items() if count == 1]
    least, prior, weight = POLICY.luck_of_unique_token
    rate = max(least, (sum(lone) + prior * weight) / (len(lone) + weight))
    unseen = put_out - seen.keys()
    right = len(unseen & in_batch)
    return UniqueTokens(right=right, of=len(unseen), p=float(bdtrc(right - 1, len(unseen), rate)))
