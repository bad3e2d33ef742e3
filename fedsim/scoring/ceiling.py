"""What differential privacy proves: of 100 people, the most that any attack confirms at 1% false alarms.

For every epsilon, a test's rate of true positives is at most e^epsilon times its rate of false alarms, plus
delta(epsilon). The least of these bounds is the trade-off curve of Dong, Roth and Su (2022). Google's
dp-accounting gives delta(epsilon), rounded up, for the worse of adding and removing a person. It is imported
only where there is an account.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np
from scipy.special import ndtri

# Runs of equal Gaussian steps: noise multiplier, Poisson sample rate, count.
History = Iterable[tuple[float, float, int]]

USUAL_DELTA = 1e-5
_FALSE_ALARMS = 0.01
# Each gives a valid bound, and a larger one gives more than 100.
_EPSILONS = np.linspace(0, -math.log(_FALSE_ALARMS), 1000)
# Below this multiplier the noise hides under 1 person in 100, and the privacy loss is too wide to tabulate.
_LEAST_NOISE = 0.2
# The privacy loss is tabulated at a share of a step's spread, and never more finely than dp-accounting does.
_SHARE_OF_SPREAD, _FINEST_INTERVAL = 0.02, 1e-4


def ceiling(history: History) -> float:
    """Rounded up to a hundredth."""
    runs, precision = [], 0.0
    for noise, rate, steps in history:
        if rate < 1 or not noise:
            runs.append((noise, rate, steps))
        else:
            precision += steps / noise**2
    # Steps on all records add up to one Gaussian mechanism exactly.
    if precision:
        runs.append((precision**-0.5, 1.0, 1))
    return min(100.0, math.ceil(_confirmed_share(tuple(runs)) * 10_000) / 100)


@functools.lru_cache
def _confirmed_share(runs: tuple[tuple[float, float, int], ...]) -> float:
    if any(noise < _LEAST_NOISE for noise, _, _ in runs):
        # Only those who were never drawn are hidden.
        return _FALSE_ALARMS + 1 - math.prod((1 - rate) ** steps for _, rate, steps in runs)
    from dp_accounting.pld import privacy_loss_distribution as distributions

    interval = max(_FINEST_INTERVAL, _SHARE_OF_SPREAD * min(rate / noise for noise, rate, _ in runs))
    loss = distributions.identity(interval)
    for noise, rate, steps in runs:
        step = distributions.from_gaussian_mechanism(
            noise, value_discretization_interval=interval, sampling_prob=rate
        )
        loss = loss.compose(step.self_compose(steps))
    return float(np.min(np.exp(_EPSILONS) * _FALSE_ALARMS + loss.get_delta_for_epsilon(_EPSILONS)))


def gaussian_epsilon(noise: float, delta: float = USUAL_DELTA) -> float:
    """The exact epsilon of one step on all records, with this noise multiplier."""
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(noise, delta))


def largest_epsilon(risk_limit: float, delta: float = USUAL_DELTA) -> float:
    """The largest budget, in hundredths, at which a Gaussian mechanism has a ceiling of at most `risk_limit`.

    It is 0 where the limit is no more than guessing confirms.
    """
    # Room is left for the ceiling's rounding.
    shift = ndtri((risk_limit - 0.02) / 100) - ndtri(_FALSE_ALARMS)
    return math.floor(100 * gaussian_epsilon(1 / shift, delta)) / 100 if shift > 0 else 0.0
