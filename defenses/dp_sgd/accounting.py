"""A client's cumulative (epsilon, delta), kept in its memory."""

import functools
import math
import warnings
from dataclasses import dataclass

from opacus.accountants import create_accountant
from opacus.accountants.utils import get_noise_multiplier

from fedsim import Client, Refusal

# Runs of equal steps, as Opacus keeps them: noise multiplier, sample rate, count.
History = list[tuple[float, float, int]]
# Opacus warns when its best Renyi order is the first or last that it tried. The bound holds all the same.
_LOOSE_BOUND = "Optimal order is the"
_USUAL_DELTA = 1e-5


def check_budget_options(noise_multiplier: float | None, target: float | None, cap: float | None) -> None:
    if noise_multiplier is not None and target is not None:
        raise ValueError("give noise_multiplier or target_epsilon, not both.")
    if target and cap and target > cap:
        raise ValueError("target_epsilon lies above max_epsilon. Lower it, or raise the cap.")


def checked_delta(asked: float | None, people: int) -> float:
    """By default 1e-5, or the largest power of ten that is at most a tenth of one over `people`."""
    if asked is None:
        return min(_USUAL_DELTA, float(f"1e-{math.ceil(math.log10(10 * people))}"))
    if asked >= 1 / people:
        raise Refusal(
            f"delta {asked:g} is not below one over the {people:,} people that it trains on, and would allow "
            f"one's records to be published outright. Leave it out, for {checked_delta(None, people):g}."
        )
    return asked


@functools.lru_cache
def noise_for_epsilon(epsilon: float, delta: float, rate: float, steps: int, accountant: str) -> float:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _LOOSE_BOUND)
        try:
            return get_noise_multiplier(
                target_epsilon=epsilon,
                target_delta=delta,
                sample_rate=rate,
                steps=steps,
                accountant=accountant,
            )
        except ValueError as error:
            tighter = "Set `accountant: prv`, which is tighter, or raise" if accountant == "rdp" else "Raise"
            raise Refusal(
                f"the accountant '{accountant}' cannot show an epsilon as low as {epsilon:g} at delta "
                f"{delta:g}. {tighter} target_epsilon."
            ) from error


def account_after(client: Client, noise: float, rate: float, steps: int) -> tuple[History, str]:
    """The history and the unit of the client's account, once it has taken these steps too.

    An account that mixes units holds for a record only. Taking one record away can turn its person's clipped
    gradient around, which moves the sum by twice the norm. So steps by person then count at half their noise.
    """
    booked = client.account() or {"unit": client.unit}
    # Formats 1 to 3 have no unit.
    unit, history = booked.get("unit", "record"), [tuple(run) for run in booked.get("history", [])]
    if (unit, client.unit) == ("person", "record"):
        unit, history = "record", [(earlier / 2, *rest) for earlier, *rest in history]
    elif unit != client.unit:
        noise /= 2
    if history and history[-1][:2] == (noise, rate):
        steps += history.pop()[2]
    return [*history, (noise, rate, steps)], unit


@dataclass(frozen=True)
class Budget:
    client: Client
    noise: float
    rate: float
    delta: float
    accountant: str
    cap: float | None

    def refuse_overspending(self, steps: int) -> None:
        history, _ = account_after(self.client, self.noise, self.rate, steps)
        if self.cap is not None and (epsilon := self._epsilon(history)) > self.cap:
            raise Refusal(
                f"round {self.client.round} would take epsilon to {epsilon:.3g}, past max_epsilon "
                f"{self.cap:g}. Train fewer rounds, add noise or raise the cap."
            )

    def spend_step(self) -> None:
        with self.client.exclusively():
            # Another run on the ledger may have spent since this round was checked.
            self.refuse_overspending(1)
            history, unit = account_after(self.client, self.noise, self.rate, 1)
            epsilon = self._epsilon(history)
            spent = {
                "epsilon": epsilon if math.isfinite(epsilon) else None,
                "delta": self.delta,
                "accountant": self.accountant,
                "noise_multiplier": self.noise,
                "sample_rate": self.rate,
                "steps": sum(count for _, _, count in history),
                "history": history,
                "unit": unit,
            }
            self.client.book(spent)

    def _epsilon(self, history: History) -> float:
        return _epsilon(tuple(history), self.delta, self.accountant)


# The canaries' steps, and other clients of the same size, ask for the same.
@functools.lru_cache(maxsize=4096)
def _epsilon(history: tuple[tuple[float, float, int], ...], delta: float, name: str) -> float:
    if any(noise == 0 for noise, _, _ in history):
        return math.inf
    accountant = create_accountant(name)
    accountant.history = list(history)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _LOOSE_BOUND)
        # Where delta alone covers the whole loss, Opacus's formula goes below zero.
        return max(float(accountant.get_epsilon(delta)), 0.0)
