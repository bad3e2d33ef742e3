"""Which anchors share a record, from the log odds of each pair."""

import numpy as np

_FREE_ROUNDS, _SWEEPS = 2, 4


def grouped(odds: np.ndarray, positions: np.ndarray, most: int) -> np.ndarray:
    """Each anchor's group. Groups merge while that is likelier than not, and then until `most` are left."""
    # No record has two tokens at one position. The price is finite, so that sums can be taken apart again.
    clash = -float(np.abs(odds).sum()) - 1
    odds = np.where(positions[:, None] == positions, 2 * clash, odds.astype(np.float64))
    np.fill_diagonal(odds, 0)
    groups, even = np.arange(len(odds)), np.log(most)
    for _ in range(_FREE_ROUNDS):
        groups = _moved(odds, _merged(odds, groups, even, len(odds), clash), may_leave=True)
    groups = _moved(odds, _merged(odds, groups, even, most, clash), may_leave=False)
    return np.unique(groups, return_inverse=True)[1]


def _merged(odds: np.ndarray, groups: np.ndarray, even: float, most: int, clash: float) -> np.ndarray:
    groups = np.unique(groups, return_inverse=True)[1]
    members = np.eye(groups.max() + 1)[groups]
    between, count = members.T @ odds @ members, members.shape[1]
    np.fill_diagonal(between, -np.inf)
    while count > 1:
        first, second = divmod(int(between.argmax()), len(between))
        if between[first, second] <= (even if count <= most else clash):
            break
        between[first] = between[:, first] = between[first] + between[second]
        between[second] = between[:, second] = -np.inf
        groups[groups == second], count = first, count - 1
    return groups


def _moved(odds: np.ndarray, groups: np.ndarray, may_leave: bool) -> np.ndarray:
    """Each anchor goes to the group that draws it most. If all repel it, it may leave for one of its own."""
    pull = np.eye(len(odds))[groups].T @ odds
    sizes = np.bincount(groups, minlength=len(odds))
    for _ in range(_SWEEPS):
        for anchor in range(len(odds)):
            is_open = (sizes > 0) | may_leave
            pull[groups[anchor]] -= odds[anchor]
            sizes[groups[anchor]] -= 1
            groups[anchor] = np.where(is_open, pull[:, anchor], -np.inf).argmax()
            pull[groups[anchor]] += odds[anchor]
            sizes[groups[anchor]] += 1
    return groups
