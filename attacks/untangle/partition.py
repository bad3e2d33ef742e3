"""From evidence on pairs of slots to records that hold one slot at each position."""

import numpy as np
from scipy.optimize import linear_sum_assignment

_RUN_LENGTHS = (2, 3, 5, 8)


def partition(evidence: np.ndarray, positions: np.ndarray, sweeps: int = 0) -> np.ndarray:
    """Each slot's record, chosen so that the symmetric `evidence` within records is high.

    Records grow from the left. Each sweep then exchanges single slots, runs of slots and whole tails.
    """
    columns = [np.flatnonzero(positions == position) for position in range(positions.max() + 1)]
    owners, alive = np.zeros(len(positions), dtype=np.int64), np.arange(len(columns[0]))
    # For each record, its evidence on every slot.
    totals = np.zeros((len(alive), len(positions)), dtype=evidence.dtype)
    for column in columns:
        alive = owners[column] = _best_owners(totals, alive, column)
        totals[alive] += evidence[column]
    for sweep in range(sweeps):
        for column in columns[1:]:
            totals[owners[column]] -= evidence[column]
            owners[column] = _best_owners(totals, owners[column], column)
            totals[owners[column]] += evidence[column]
        for length in _RUN_LENGTHS:
            for start in range(1 + sweep % 2 * (length // 2), len(columns) - length, length):
                _exchange_runs(evidence, positions, columns[start : start + length], owners)
        totals = _exchange_tails(evidence, positions, columns, owners)
    return owners


def _best_owners(totals: np.ndarray, records: np.ndarray, column: np.ndarray) -> np.ndarray:
    return records[linear_sum_assignment(totals[np.ix_(records, column)].T, maximize=True)[1]]


def _exchange_runs(
    evidence: np.ndarray, positions: np.ndarray, columns: list[np.ndarray], owners: np.ndarray
) -> None:
    """Among the records that reach the last of `columns`."""
    alive = np.sort(owners[columns[-1]])
    runs = np.stack(
        [column[owners[column].argsort()][np.isin(np.sort(owners[column]), alive)] for column in columns]
    )
    outside = (positions < positions[columns[0][0]]) | (positions > positions[columns[-1][0]])
    gains = evidence[runs].sum(0) @ ((owners[:, None] == alive) & outside[:, None]).astype(evidence.dtype)
    owners[runs] = alive[linear_sum_assignment(gains, maximize=True)[1]]


def _exchange_tails(
    evidence: np.ndarray, positions: np.ndarray, columns: list[np.ndarray], owners: np.ndarray
) -> np.ndarray:
    """Changes `owners`, and returns the records' evidence on every slot."""
    count = len(columns[0])
    heads, one_hot = np.zeros((count, len(owners)), evidence.dtype), np.eye(count, dtype=evidence.dtype)
    for position, column in enumerate(columns):
        alive, later = owners[column], np.flatnonzero(positions > position)
        heads[alive] += evidence[column]
        gains = heads[np.ix_(alive, later)] @ one_hot[np.ix_(owners[later], alive)]
        renamed = np.arange(count)
        renamed[alive[linear_sum_assignment(gains, maximize=True)[1]]] = alive
        owners[later] = renamed[owners[later]]
    return heads
