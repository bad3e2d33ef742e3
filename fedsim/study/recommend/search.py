"""The search: a learning rate for each defense, its weakest strength without a leak, and a fresh seed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedsim.config.schema import Config
from fedsim.planning.origin import config_as_data
from fedsim.store.results import INCONCLUSIVE, LEAKS, NO_LEAK_FOUND, Answer, Results, Utility
from fedsim.study.grid import Cell
from fedsim.study.rates import best_rate, lr_key, own_lr
from fedsim.study.recommend.baseline import Baseline
from fedsim.study.recommend.ladder import Rung, stack_name
from fedsim.study.runs import Runs

Overrides = list[tuple[str, Any]]


def verdict_of(results: Results) -> Answer:
    """The gravest of any client. A run that failed decides nothing."""
    answers = {each.verdict for each in results.verdicts}
    if LEAKS in answers:
        return LEAKS
    return NO_LEAK_FOUND if answers == {NO_LEAK_FOUND} and results.status == "complete" else INCONCLUSIVE


@dataclass
class Trial:
    """One audited setting."""

    cell: Cell
    lr: float
    results: Results
    baseline: Baseline
    # The same setting on a seed that the search did not use.
    repeat: Results | None = None

    @property
    def passes(self) -> bool:
        return all(verdict_of(each) == NO_LEAK_FOUND for each in (self.results, self.repeat) if each)

    @property
    def learns(self) -> bool:
        return all(self.baseline.is_beaten_by(each) for each in (self.results, self.repeat) if each)

    @property
    def dev_utility(self) -> float:
        return self.results.utility.dev or 0.0


def as_configured(config: Config) -> Cell:
    has_own = any(client.defenses is not None for client in config.clients.values())
    overrides = [("clients", config_as_data(config)["clients"])] if has_own else []
    label = stack_name(config.defenses) or ("each client's own" if overrides else "none")
    labels = {"defense": f"{label} (as configured)", "strength": "", "lr": f"{own_lr(config):g}"}
    return Cell(labels, [*overrides, *_central_dp(config)], config.defenses)


def _central_dp(config: Config) -> Overrides:
    own = config.server.central_dp
    return [("server.central_dp", own.model_dump())] if own else []


def cell_of(config: Config, rung: Rung, place: int, lr: float) -> Cell:
    labels = {"defense": rung.name, "strength": rung.strength(place), "lr": f"{lr:g}"}
    return Cell(labels, [(lr_key(config), lr)], rung.stack(place), place=place)


class Search:
    """Choices go by the dev split, so that the test split's figures are not tuned on."""

    def __init__(self, config: Config, rungs: Sequence[Rung], runs: Runs, shortcut: Overrides) -> None:
        """`shortcut` holds for the search's audits, and not for the repeat."""
        self.config, self.rungs, self.runs, self.shortcut = config, rungs, runs, shortcut
        self.trials: dict[str, Trial] = {}
        self.recommended: Trial | None = None
        self.baseline = Baseline(Utility())

    def run(self) -> None:
        untrained = Cell(
            {"defense": "untrained"}, [("server.lr", 0), ("rounds", 1), ("training", {})]
        ).unaudited()
        self.baseline = Baseline(self.runs.run(untrained).results[0].utility)
        self._audit(as_configured(self.config), own_lr(self.config))
        while True:
            # Runs that were made already cost nothing, so a setting that fails its repeat just reopens this.
            for rung in self.rungs:
                self._sweep(rung)
            best = self._best()
            if best is None or best.repeat:
                self.recommended = best
                return
            again = replace(best.cell, labels={**best.cell.labels, "audit": "repeat"})
            best.repeat = self.runs.run(again, [self.config.seed + 1]).results[0]

    def _best(self) -> Trial | None:
        return max(
            (each for each in self.trials.values() if each.passes and each.learns),
            key=lambda each: each.dev_utility,
            default=None,
        )

    def _sweep(self, rung: Rung) -> None:
        """Bisection, taking it that a stronger setting neither leaks more nor learns better."""
        lr, weakest, strongest = self._rate(rung), 0, rung.settings - 1
        while weakest <= strongest:
            place = (weakest + strongest) // 2
            trial, best = self._audit(cell_of(self.config, rung, place, lr), lr), self._best()
            if trial.passes:
                strongest = place - 1
            elif best and trial.dev_utility <= best.dev_utility:
                return
            else:
                weakest = place + 1

    def _rate(self, rung: Rung) -> float:
        """The best at the middle strength."""

        def utility_at(lr: float) -> float | None:
            cell = cell_of(self.config, rung, (rung.settings - 1) // 2, lr)
            return self.runs.run(cell.unaudited()).dev_utility

        return best_rate(own_lr(self.config) * rung.lr_factor, utility_at)

    def _audit(self, cell: Cell, lr: float) -> Trial:
        if cell.title not in self.trials:
            quick = replace(cell, overrides=[*cell.overrides, *self.shortcut])
            self.trials[cell.title] = Trial(cell, lr, self.runs.run(quick).results[0], self.baseline)
        return self.trials[cell.title]
