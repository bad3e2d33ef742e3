"""A round is one Gaussian mechanism on all people, and such rounds add up exactly (Dong et al., 2022)."""

import math
from dataclasses import dataclass
from typing import Self

from dp_accounting import get_epsilon_gaussian, get_sigma_gaussian

from defenses.dp_sgd.accounting import Budget, History
from fedsim import Client

_EXACT = "gaussian"
# Covers the tolerance of the library's search, so that epsilon never ends above its target.
_MARGIN = 1 + 1e-7


def noise_for_epsilon(epsilon: float, delta: float, rounds: int) -> float:
    """The noise multiplier of each round."""
    return float(get_sigma_gaussian(epsilon, delta)) * rounds**0.5 * _MARGIN


@dataclass(frozen=True)
class GaussianBudget(Budget):
    @classmethod
    def of(cls, client: Client, noise: float, delta: float, cap: float | None) -> Self:
        """The exact epsilon does not cover the sampled steps that `dp_sgd` may have left on a ledger."""
        is_sampled = any(rate < 1 for _, rate, _ in (client.account() or {}).get("history", []))
        return cls(client, noise, 1.0, delta, "rdp" if is_sampled else _EXACT, cap)

    def _epsilon(self, history: History) -> float:
        if self.accountant != _EXACT:
            return super()._epsilon(history)
        if any(noise == 0 for noise, _, _ in history):
            return math.inf
        # A step that another run has booked meanwhile counts as if it drew everyone, which overstates it.
        precision = sum(steps / noise**2 for noise, _, steps in history)
        return float(get_epsilon_gaussian(precision**-0.5, self.delta))
