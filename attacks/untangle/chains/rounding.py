"""From evidence on which slot follows which to records."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

_BALANCING_STEPS = 30


def balanced(scores: torch.Tensor) -> torch.Tensor:
    """A soft assignment, in which each slot has one successor and one predecessor (Sinkhorn, 1964)."""
    table = (scores - scores.amax(1, keepdim=True)).clamp_min(-40).exp()
    for _ in range(_BALANCING_STEPS):
        table /= table.sum(0)
        table /= table.sum(1, keepdim=True)
    return table


def chains(scores: np.ndarray, starts: np.ndarray) -> list[list[int]]:
    """Each record's slots, in order. The last leads to some start, and a slot that follows itself is idle.

    A cycle without a start is patched into a record where that costs least (Karp, 1979).
    """
    follower, is_start = linear_sum_assignment(scores, maximize=True)[1], np.zeros(len(scores), dtype=bool)
    is_start[starts] = True
    while True:
        records = [_from(start, follower, is_start) for start in starts.tolist()]
        placed = np.concatenate(records)
        loose = np.setdiff1d(np.flatnonzero(follower != np.arange(len(follower))), placed)
        if not len(loose):
            return records
        current = scores[np.arange(len(follower)), follower]
        gains = scores[np.ix_(loose, follower[placed])] + scores[np.ix_(placed, follower[loose])].T
        row, column = np.unravel_index((gains - current[loose, None] - current[placed]).argmax(), gains.shape)
        pair = [loose[row], placed[column]]
        follower[pair] = follower[pair[::-1]]


def _from(start: int, follower: np.ndarray, is_start: np.ndarray) -> list[int]:
    record = [start]
    while not is_start[follower[record[-1]]]:
        record.append(int(follower[record[-1]]))
    return record
