"""The runs that `fedsim recommend` makes, and which setting it picks from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fedsim.store.results import (
    INCONCLUSIVE,
    LEAKS,
    NO_LEAK_FOUND,
    WITHIN_LIMIT,
    Answer,
    Results,
    Utility,
)
from fedsim.study.grid import Cell
from fedsim.study.recommend.baseline import Baseline
from fedsim.study.runs import Runs

# A candidate's setting under a given risk limit.
AtLimit = Callable[[float], Cell]

UNTRAINED = Cell({"defense": "untrained"}, [("server.lr", 0), ("rounds", 1), ("training", {})]).unaudited()
PLOTTED_LIMITS = (2.0, 5.0, 10.0, 25.0, 50.0)


def verdict_of(results: Results) -> Answer:
    """The gravest of any client. A run that failed decides nothing."""
    answers = {each.verdict for each in results.verdicts}
    if LEAKS in answers:
        return LEAKS
    if not answers or INCONCLUSIVE in answers or results.status != "complete":
        return INCONCLUSIVE
    return NO_LEAK_FOUND if NO_LEAK_FOUND in answers else WITHIN_LIMIT


@dataclass
class Trial:
    """One audited setting."""

    cell: Cell
    results: Results
    baseline: Baseline
    # Without a proof: the same setting on a fresh seed.
    repeat: Results | None = None

    @property
    def verdict(self) -> Answer:
        return verdict_of(self.repeat or self.results)

    @property
    def learns(self) -> bool:
        return all(self.baseline.is_beaten_by(each) for each in (self.results, self.repeat) if each)

    @property
    def dev_utility(self) -> float:
        return self.results.utility.merit(self.results.utility.dev)


def best_of(trials: Sequence[Trial]) -> Trial | None:
    """A proof comes before utility. The dev split decides, so that the test split is not tuned on."""
    passing = (each for each in trials if each.verdict in (WITHIN_LIMIT, NO_LEAK_FOUND) and each.learns)
    return max(passing, key=lambda each: (each.verdict == WITHIN_LIMIT, each.dev_utility), default=None)


@dataclass
class Choice:
    """It can be summarised at any point, so that an interrupted command leaves what it found."""

    risk_limit: float
    # The job as configured comes first.
    trials: list[Trial] = field(default_factory=list)
    recommended: Trial | None = None
    # The most useful candidate, and its utility by limit. These runs have no part in the choice.
    plotted: Trial | None = None
    by_limit: dict[float, Utility] = field(default_factory=dict)

    def make(self, runs: Runs, own: Cell, candidates: Sequence[AtLimit]) -> None:
        def run(cell: Cell, *seeds: int) -> Results:
            return runs.run(cell, seeds).results[0]

        baseline = Baseline(run(UNTRAINED).utility)
        self.trials.append(Trial(own, run(own), baseline))
        for cell in (at_limit(self.risk_limit) for at_limit in candidates):
            self.trials.append(Trial(cell, run(cell), baseline))
        while (best := best_of(self.trials)) and best.verdict == NO_LEAK_FOUND and not best.repeat:
            again = replace(best.cell, labels={**best.cell.labels, "audit": "repeat"})
            best.repeat = run(again, runs.loaded.study.seeds[0] + 1)
        self.recommended = best
        if not candidates:
            return
        self.plotted, at_limit = max(
            zip(self.trials[1:], candidates, strict=True),
            key=lambda pair: (pair[0] is best, pair[0].dev_utility),
        )
        self.by_limit[self.risk_limit] = self.plotted.results.utility
        for limit in (limit for limit in PLOTTED_LIMITS if limit != self.risk_limit):
            self.by_limit[limit] = run(at_limit(limit).unaudited()).utility
