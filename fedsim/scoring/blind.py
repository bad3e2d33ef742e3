"""A membership test that never reads the update. If it beats chance, the two sides differ by themselves."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from fedsim.decision.policy import POLICY

_DRAWS = 999
# The comparison is quadratic, and a sample tells as much.
_MOST_A_SIDE = 500


def blind_test(
    members: Sequence[Sequence[int]], others: Sequence[Sequence[int]]
) -> tuple[np.ndarray, np.ndarray, float] | None:
    """Each side's scores for how much more a record is like the other members in its words and its length.

    Also the p-value of a kernel two-sample test on that similarity. None for too few records.
    """
    if min(len(members), len(others)) < POLICY.fewest_for_blind_test:
        return None
    members, others = members[:_MOST_A_SIDE], others[:_MOST_A_SIDE]
    similarity = _similarity([*members, *others])
    is_member = np.arange(len(similarity)) < len(members)
    shuffled = np.random.default_rng(0).permuted(np.tile(is_member, (_DRAWS, 1)), axis=1)
    sides = np.vstack([is_member, shuffled]).astype(float)
    # A record is left out of its own side's mean.
    scores = sides @ similarity / (len(members) - sides) - (1 - sides) @ similarity / (
        len(others) - 1 + sides
    )
    gaps = (scores * (sides / len(members) - (1 - sides) / len(others))).sum(1)
    return scores[0, is_member], scores[0, ~is_member], float((gaps >= gaps[0] - 1e-12).mean())


def _similarity(records: Sequence[Sequence[int]]) -> np.ndarray:
    rows, tokens = zip(*((row, token) for row, ids in enumerate(records) for token in set(ids)), strict=True)
    holds = csr_array((np.ones(len(rows)), (rows, tokens)))
    shared = (holds @ holds.T).toarray()
    lengths = np.log([len(ids) for ids in records])
    parts = shared / np.sqrt(np.outer(*[shared.diagonal()] * 2)), -np.abs(lengths[:, None] - lengths)
    apart = ~np.eye(len(records), dtype=bool)
    return sum(part / (part[apart].std() or 1) for part in parts) * apart
