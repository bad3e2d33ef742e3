import numpy as np
import pytest
from scipy.stats import norm

from fedsim.scoring.ceiling import ceiling, gaussian_epsilon, largest_epsilon


@pytest.mark.parametrize(
    ("mu", "epsilon", "most"), [(0.268, 1, 2.0), (0.719, 3, 5.4), (1.045, 4.6, 10), (1.666, 8, 25.5)]
)
def test_a_gaussian_mechanism_has_its_closed_form(mu, epsilon, most):
    exact = 100 * norm.cdf(mu - norm.ppf(0.99))
    assert exact <= ceiling([(1 / mu, 1, 1)]) <= exact + 0.011
    assert ceiling([(1 / mu, 1, 1)]) == pytest.approx(most, abs=0.06)
    assert gaussian_epsilon(1 / mu) == pytest.approx(epsilon, abs=0.02)


def test_runs_of_steps_add_up():
    assert ceiling([(4, 1, 8), (2, 1, 2)]) == ceiling([(1, 1, 1)])
    assert ceiling([(2, 0.3, 4), (2, 0.3, 6)]) == pytest.approx(ceiling([(2, 0.3, 10)]), abs=0.011)
    assert ceiling([(2, 0.3, 10), (2, 1, 1)]) > max(ceiling([(2, 0.3, 10)]), ceiling([(2, 1, 1)])) + 1


def test_one_sampled_step_is_a_mixture():
    exact = 100 * (0.8 * 0.01 + 0.2 * norm.cdf(1 / 0.7 - norm.ppf(0.99)))
    assert exact <= ceiling([(0.7, 0.2, 1)]) <= exact + 0.02


def test_the_best_attack_on_sampled_steps_reaches_the_ceiling_and_no_more():
    noise, rate, steps, rng = 1.2, 0.25, 20, np.random.default_rng(0)

    def likelihood_ratios(present):
        seen = rng.normal(0, noise, (400_000, steps)) + present * (rng.random((400_000, steps)) < rate)
        return np.log(1 - rate + rate * np.exp((seen - 0.5) / noise**2)).sum(1)

    absent, present = likelihood_ratios(0), likelihood_ratios(1)
    shown_present = 100 * np.mean(present > np.quantile(absent, 0.99))
    shown_absent = 100 * np.mean(absent < np.quantile(present, 0.01))
    assert ceiling([(noise, rate, steps)]) == pytest.approx(max(shown_present, shown_absent), abs=0.3)


@pytest.mark.parametrize(
    ("history", "least", "most"),
    [
        ([(0, 1, 1)], 100, 100),
        ([(1e-3, 1, 30)], 100, 100),
        ([(1e-6, 0.5, 300)], 100, 100),
        # Without noise, whoever is drawn is confirmed.
        ([(1e-3, 0.02, 3)], 100 * (1 - 0.98**3), 7),
        ([(1e4, 0.01, 1)], 1, 1.02),
        # By the central limit theorem of Bu et al. (2020), mu is 0.185, which gives 1.61.
        ([(1, 0.001, 20_000)], 1.6, 1.7),
        ([(0.2, 0.5, 3000)], 100, 100),
    ],
)
def test_extreme_accounts(history, least, most):
    assert least <= ceiling(history) <= most


@pytest.mark.parametrize("limit", [1.5, 2, 10, 25, 90])
def test_the_largest_budget_stays_within_the_limit_and_nearly_reaches_it(limit):
    from dp_accounting import get_sigma_gaussian

    assert limit - 0.06 < ceiling([(get_sigma_gaussian(largest_epsilon(limit), 1e-5), 1, 1)]) <= limit


def test_no_budget_is_within_what_guessing_confirms():
    assert largest_epsilon(1) == largest_epsilon(0.005) == 0
