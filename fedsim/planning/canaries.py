"""How many gradient canaries a client gets."""

from collections.abc import Sequence
from typing import NamedTuple

from fedsim.client.canaries import default_count, plant, train_round
from fedsim.config.schema import Config
from fedsim.defense.base import Client
from fedsim.defense.stacking import Listed, reports_epsilon, try_configuring
from fedsim.training.settings import Training

_TRIAL_CANARIES = 16


class CanaryPlan(NamedTuple):
    number: int = 0
    # Why there are none, although they were wanted.
    fault: str | None = None


def plan_canaries(config: Config, stack: Sequence[Listed], training: Training, client: Client) -> CanaryPlan:
    asked = config.gradient_canaries
    if not asked or not reports_epsilon(stack):
        return CanaryPlan(
            fault="it reports no epsilon for them to test." if asked and asked is not True else None
        )
    defended = try_configuring(stack, training, client.detached())
    if not defended.gradient:
        return CanaryPlan(fault="its defenses give no gradient function to test.")
    population = client.drawn_from(defended)
    try:
        train_round(plant(_TRIAL_CANARIES, 0), defended.replace(steps=1), population, 1, seed=0)
    except Exception as error:
        return CanaryPlan(fault=f"its gradient function raised {type(error).__name__} on them: {error}")
    return CanaryPlan(default_count(population, defended, client.rounds) if asked is True else asked)
