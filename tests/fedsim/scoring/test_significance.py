"""The permutation test and the scores of membership, against plain versions."""

import itertools

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from benchmarks.false_alarms import SETTINGS, verdicts
from fedsim.scoring.blind import blind_test
from fedsim.scoring.permutation import Stratum, p_value
from fedsim.scoring.roc import separation


@pytest.mark.parametrize("seed", range(4))
def test_the_p_value_is_that_of_trying_every_batch(seed):
    values = np.random.default_rng(seed).normal(size=(12, 1))
    values[:3] += seed / 2
    sums = [values[list(batch)].sum() for batch in itertools.combinations(range(12), 3)]
    assert p_value([Stratum(values, 3)]) == pytest.approx(np.mean(sums >= sums[0]), abs=0.015, rel=0.2)


def test_looking_at_more_scores_costs_and_looking_twice_at_one_does_not():
    values = np.random.default_rng(0).normal(size=(60, 8))
    values[:4, 0] += 1.2
    one, twice, many = (p_value([Stratum(values[:, columns], 4)]) for columns in ([0], [0, 0], range(8)))
    assert one == twice
    assert many == pytest.approx(8 * one, rel=0.3)


def test_auc_and_the_share_found_are_the_textbook_ones():
    rng = np.random.default_rng(0)
    inside, outside = rng.integers(5, 40, 70), rng.integers(0, 30, 200)
    found = separation(inside, outside)
    assert found.auc == pytest.approx(mannwhitneyu(inside, outside).statistic / (70 * 200))
    fair = [np.mean(inside > bar) for bar in range(40) if np.sum(outside > bar) < 0.01 * 200]
    assert found.tpr_at_1pct_fpr == pytest.approx(max(fair))


def test_the_blind_test_notices_records_from_another_source():
    rng = np.random.default_rng(0)
    first, second, foreign = (rng.integers(low, low + 200, (40, 12)).tolist() for low in (0, 0, 100))
    assert blind_test(first, second)[2] > 0.05
    assert blind_test(first, foreign)[2] <= 0.001


@pytest.mark.parametrize("setting", SETTINGS)
def test_an_attack_that_ignores_the_update_raises_no_alarm(setting):
    assert "leaks" not in verdicts(setting, trials=6)
