"""LAMP with no shortcut: the oracle of the tests, and the yardstick of `fedsim bench`."""

from collections.abc import Sequence

import torch

from attacks._engine.baseline import Baseline
from attacks._engine.search import Search
from attacks.lamp import Lamp
from attacks.lamp.moves import DiscretePhase, Order, Reorderings
from fedsim import AttackContext, Observation


class EveryCandidate(DiscretePhase):
    def choose(self, search: Search, row: int, record: int, orders: Sequence[Order]) -> Order:
        reorderings = Reorderings(search, row, record)

        def total(order: Order) -> float:
            return self.priors(search, row, record, [order])[0] + reorderings.distances([order])[0]

        return min(orders, key=total)


class BaselineLamp(Lamp):
    stop_early: bool = False

    def make_matcher(self, observation: Observation, device: torch.device) -> Baseline:
        return Baseline(observation.model().to(device), observation.training.dropout)

    def discrete_phase(self, observation: Observation, context: AttackContext) -> DiscretePhase:
        prior = self.load_prior(observation.language, context.device, packed=False)
        return EveryCandidate(self.move_candidates, prior, self.lm_weight, observation.decode, context)
