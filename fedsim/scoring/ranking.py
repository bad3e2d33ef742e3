"""Do members rank above other people: on average, at the very top, or among the riskiest?"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln
from scipy.stats import rankdata

from fedsim.decision.policy import POLICY
from fedsim.scoring.permutation import Stratum, p_value
from fedsim.store.people import Person

# Raised to this power, ranks favour a few members near the top.
_POWER = 16


@dataclass(frozen=True)
class Ranking:
    """A row for each tested person. `scores` has a column for the attack, and then one for each baseline."""

    scores: np.ndarray
    is_member: np.ndarray
    # Equal for people who are alike but for membership. Only they trade places in a permutation.
    peers: np.ndarray
    held: np.ndarray

    @classmethod
    def of(cls, people: Sequence[Person], record_scores: Sequence[np.ndarray]) -> "Ranking":
        """`record_scores` has, for each person, a row for each of their tested records."""
        is_member, groups = np.array([each.is_member for each in people]), dict[tuple[int, ...], int]()
        peers = [
            groups.setdefault((person.client, person.size_class, len(rows).bit_length()), len(groups))
            for person, rows in zip(people, record_scores, strict=True)
        ]
        held = np.array([each.held for each in people])
        return cls(joint_scores(record_scores, is_member), is_member, np.array(peers), held)

    def among(self, chosen: np.ndarray) -> "Ranking":
        return Ranking(self.scores[chosen], self.is_member[chosen], self.peers[chosen], self.held[chosen])

    def sides(self, column: int = 0) -> tuple[np.ndarray, np.ndarray]:
        return self.scores[self.is_member, column], self.scores[~self.is_member, column]

    def strata(self) -> list[Stratum]:
        ranks = rankdata(self.scores, axis=0) / len(self.scores)
        values = np.column_stack([ranks, ranks[:, 0] ** _POWER])
        groups = (self.peers == group for group in np.unique(self.peers))
        return [
            Stratum(
                np.vstack([values[group & self.is_member], values[group & ~self.is_member]]),
                int(self.is_member[group].sum()),
            )
            for group in groups
        ]

    def average_p_value(self) -> float | None:
        """None where no member has a peer."""
        return p_value(self.strata())

    def top_p_value(self) -> float:
        """Of the count above all others, or above the threshold, corrected for both and for the columns."""
        ranks = {1, POLICY.threshold_rank(int((~self.is_member).sum()))}
        found = [self._top_p_value(column, rank) for column in range(self.scores.shape[1]) for rank in ranks]
        return min(1.0, len(found) * min(found))

    def _top_p_value(self, column: int, rank: int) -> float:
        """To beat the other at this rank, k members must be among the first k + rank - 1 people."""
        inside, outside = self.sides(column)
        found = int((inside > np.sort(outside)[-rank]).sum())
        first = self.peers[np.argsort(-self.scores[:, column], kind="stable")[: found + rank - 1]]
        counts = (
            _members_drawn(self.is_member[self.peers == group], int(drawn))
            for group, drawn in zip(*np.unique(first, return_counts=True), strict=True)
        )
        return float(functools.reduce(np.convolve, counts, np.ones(1))[found:].sum())

    def most_records_p_value(self) -> float:
        """How rarely members with many records rank as high among everyone. They may have no peers.

        A person's signal grows with their records, and their share of the level with the square of that.
        """
        weights = np.where(self.is_member, (self.held - 1.0) ** 2, 0)
        if not weights.any():
            return 1.0
        places = rankdata(-self.scores[:, 0], method="max") / len(self.scores)
        return min(1.0, float((places[weights > 0] / weights[weights > 0]).min() * weights.sum()))


def joint_scores(record_scores: Sequence[np.ndarray], is_member: np.ndarray) -> np.ndarray:
    """The sum of each person's scores, on one scale for any number of records.

    Unused people give the centre, and the correlation among one person's records. A sum of n then has
    n (1 + (n - 1) correlation) times the variance of one (Kish's design effect).
    """
    counts, scores = np.array(list(map(len, record_scores))), np.concatenate(record_scores)
    if counts.max() == 1:
        return scores
    unused, starts = np.repeat(~is_member, counts), counts.cumsum() - counts
    scores = scores - scores[unused].mean(0)
    sums, squares = np.add.reduceat(scores, starts), np.add.reduceat(scores**2, starts)
    products = (sums**2 - squares)[~is_member].sum(0)
    if_equal = (counts * (counts - 1))[~is_member].sum() * (scores[unused] ** 2).mean(0)
    correlation = np.divide(products, if_equal, out=np.ones_like(products), where=if_equal > 0).clip(0, 1)
    return sums / np.sqrt(counts[:, None] * (1 + (counts[:, None] - 1) * correlation))


def _members_drawn(is_member: np.ndarray, drawn: int) -> np.ndarray:
    """The hypergeometric chances of 0 to `drawn` members."""

    def log_choose(count: int, chosen: np.ndarray | int) -> np.ndarray:
        return gammaln(count + 1) - gammaln(chosen + 1) - gammaln(count - chosen + 1)

    members, found = int(is_member.sum()), np.arange(drawn + 1)
    ways = log_choose(members, found) + log_choose(len(is_member) - members, drawn - found)
    return np.exp(ways - log_choose(len(is_member), drawn))
