"""Which anchors share a record, from the log odds of each pair. A group pools its evidence in sweeps."""

import numpy as np

_FREE_ROUNDS, _SWEEPS = 2, 4


def grouped(odds: np.ndarray, positions: np.ndarray, max_groups: int) -> np.ndarray:
    """Each anchor's group, by agglomerative clustering down to at most `max_groups`."""
    # No record has two tokens at one position. The penalty is finite, so that it can be subtracted again.
    penalty = -float(np.abs(odds).sum()) - 1
    odds = np.where(positions[:, None] == positions, 2 * penalty, odds.astype(np.float64))
    np.fill_diagonal(odds, 0)
    groups, threshold = np.arange(len(odds)), np.log(max_groups)
    for _ in range(_FREE_ROUNDS):
        groups = _moved(odds, _merged(odds, groups, threshold, len(odds), penalty), may_leave=True)
    groups = _moved(odds, _merged(odds, groups, threshold, max_groups, penalty), may_leave=False)
    return np.unique(groups, return_inverse=True)[1]


def _merged(
    odds: np.ndarray, groups: np.ndarray, threshold: float, max_groups: int, penalty: float
) -> np.ndarray:
    groups = np.unique(groups, return_inverse=True)[1]
    members = np.eye(groups.max() + 1)[groups]
    between, count = members.T @ odds @ members, members.shape[1]
    np.fill_diagonal(between, -np.inf)
    while count > 1:
        first, second = divmod(int(between.argmax()), len(between))
        if between[first, second] <= (threshold if count <= max_groups else penalty):
            break
        between[first] = between[:, first] = between[first] + between[second]
        between[second] = between[:, second] = -np.inf
        groups[groups == second], count = first, count - 1
    return groups


def _moved(odds: np.ndarray, groups: np.ndarray, may_leave: bool) -> np.ndarray:
    """Each anchor moves to the group with the best total log odds, or with `may_leave` to a new one."""
    totals = np.eye(len(odds))[groups].T @ odds
    sizes = np.bincount(groups, minlength=len(odds))
    for _ in range(_SWEEPS):
        for anchor in range(len(odds)):
            is_open = (sizes > 0) | may_leave
            totals[groups[anchor]] -= odds[anchor]
            sizes[groups[anchor]] -= 1
            groups[anchor] = np.where(is_open, totals[:, anchor], -np.inf).argmax()
            totals[groups[anchor]] += odds[anchor]
            sizes[groups[anchor]] += 1
    return groups
