"""The lines of a study's table: one attack in one setting, over batches and seeds."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from fedsim.decision.decide import decide_all
from fedsim.store.attack_result import SERVER, AttackResult
from fedsim.store.evidence import ALL_METRICS, MEMBERSHIP_METRICS
from fedsim.store.results import INCONCLUSIVE, LEAKS, PASSING, Results
from fedsim.study.grid import Cell
from fedsim.study.intervals import Estimate, estimate
from fedsim.study.schema import Study

UTILITY = "utility"
# The remarks that warn of a score that may be too low.
UNDERSTATING: dict[str, Callable[[AttackResult], object]] = {
    "failed": lambda row: row.outcome.status == "failed",
    "reduced budget": lambda row: row.outcome.cut_short,
    "known to be weak here": lambda row: row.outcome.weaknesses or row.is_beyond_reach,
    "non-adaptive": lambda row: row.outcome.status == "ok" and not row.outcome.adaptive,
}
_LEAKED: dict[str | None, str] = {"tokens": " tokens", "membership": " membership"}


@dataclass
class Finished:
    cell: Cell
    # One for each seed.
    results: list[Results]
    # Set on the strength that a search chose: it keeps the utility over all seeds, or it falls short.
    chosen: bool = False
    falls_short: bool = False

    @property
    def dev_utility(self) -> float | None:
        values = [
            each.utility.merit(each.utility.dev) for each in self.results if each.utility.dev is not None
        ]
        return statistics.fmean(values) if values and len(values) == len(self.results) else None


@dataclass
class Line:
    labels: dict[str, str]
    finished: Finished
    by_seed: dict[int, list[AttackResult]] = field(default_factory=lambda: defaultdict(list))

    @property
    def rows(self) -> list[AttackResult]:
        return [row for rows in self.by_seed.values() for row in rows]

    @property
    def batches(self) -> int:
        return sum(bool(row.evidence) for row in self.rows)

    def score(self, metric: str, chance: bool = False) -> Estimate | None:
        if metric == UTILITY:
            utilities = (
                results.utility.trivial if chance else results.utility for results in self.finished.results
            )
            return estimate([[utility.test if utility else None] for utility in utilities])
        return estimate([_scores(rows, metric, chance) for rows in self.by_seed.values()])

    def published(self, study: Study, metric: str) -> float | None:
        """A row that names no attack is a mean over the paper's, and stands beside each of ours."""
        for row in study.published.rows if study.published else ():
            named = {key: str(value) for key, value in row.items() if key not in ALL_METRICS}
            if metric in row and all(self.labels.get(key) == value for key, value in named.items()):
                return float(row[metric])
        return None

    @property
    def verdict(self) -> str:
        """The worst of any client. A leak goes by this line's captures, and a pass by the whole run."""
        found = set()
        for seed, own in self.by_seed.items():
            results, captures = self.finished.results[seed], {(row.client, row.round) for row in own}
            whole = {each.client: each.verdict for each in results.verdicts if each.verdict in PASSING}
            rows = [row for row in results.attacks if (row.client, row.round) in captures]
            for (observer, client), each in decide_all(rows).items():
                if observer == SERVER:
                    leak = each.leak and LEAKS + _LEAKED.get(each.leak.leak, "")
                    found.add(whole.get(client) or leak or INCONCLUSIVE)
        return worst_of(found)

    def remarks(self, study: Study) -> str:
        rows = self.rows
        marks = {
            f"strongest that keeps {study.keep_utility or 0:.0%}": self.finished.chosen,
            f"keeps less than {study.keep_utility or 0:.0%}": self.finished.falls_short,
            "not applicable": any(row.outcome.status == "not_applicable" for row in rows),
            **{mark: any(map(holds, rows)) for mark, holds in UNDERSTATING.items()},
            "tampered model, not honest-but-curious": any(row.update.tampered for row in rows),
            f"given {' and '.join(rows[0].method.knowledge)}": bool(rows[0].method.knowledge),
        }
        return "; ".join(mark for mark, holds in marks.items() if holds)


@dataclass
class Interpolated(Line):
    """A swept defense at a given utility. Each seed's scores are read off its own curve."""

    utility: float = 0.0
    # By seed: the lines on either side of that utility, each with its weight.
    neighbours: dict[int, list[tuple[Line, float]]] = field(default_factory=dict)

    @property
    def batches(self) -> int:
        return sum(
            bool(row.evidence) for seed, pair in self.neighbours.items() for row in pair[0][0].by_seed[seed]
        )

    def score(self, metric: str, chance: bool = False) -> Estimate | None:
        def of_seed(seed: int) -> float | None:
            total = 0.0
            for line, weight in self.neighbours[seed]:
                if not (own := estimate([_scores(line.by_seed[seed], metric, chance)])):
                    return None
                total += weight * own.mean
            return total

        if metric == UTILITY:
            return super().score(metric, chance) if chance else Estimate(self.utility, None, 1)
        return estimate([[of_seed(seed)] for seed in self.neighbours])

    @property
    def verdict(self) -> str:
        return ""

    def remarks(self, study: Study) -> str:
        if not self.neighbours:
            return "not reached by the sweep"
        reached = f"interpolated, on {len(self.neighbours)} of {len(study.seeds)} seeds"
        return "; ".join(filter(None, [reached, super().remarks(study)]))


def worst_of(verdicts: Iterable[str]) -> str:
    """An interpolated line has none."""
    worst_first = [LEAKS, *(LEAKS + what for what in _LEAKED.values()), INCONCLUSIVE, *PASSING, ""]
    return min(verdicts, key=worst_first.index, default=INCONCLUSIVE)


def top_of(metric: str) -> float:
    return 1.0 if metric in MEMBERSHIP_METRICS else 100.0


def lines_of(study: Study, finished: Finished) -> list[Line]:
    lines: dict[tuple[str, ...], Line] = {}
    own: dict[str, str]
    for seed, results in enumerate(finished.results):
        for row in results.attacks:
            if row.update.observer != SERVER or row.outcome.status == "skipped":
                continue
            own = {key: str(getattr(row, key)) for key in study.split_by}
            own["attack"] = row.id
            line = lines.setdefault(tuple(own.values()), Line({**finished.cell.labels, **own}, finished))
            line.by_seed[seed].append(row)
    return list(lines.values())


def at_equal_utility(study: Study, lines: Sequence[Line]) -> Iterator[Interpolated]:
    """Where a seed's utility first falls to the one asked for, from no defense to the strongest."""
    defense_labels = {"defense", "strength", "lr"} if study.tune_lr else {"defense", "strength"}

    def setting(line: Line) -> tuple[str, ...]:
        return tuple(label for key, label in line.labels.items() if key not in defense_labels)

    undefended = {setting(line): [line] for line in lines if not line.finished.cell.defenses}
    curves = defaultdict(list)
    for line in (line for line in lines if "strength" in line.labels):
        curves[line.labels["defense"], setting(line)].append(line)
    for utility, ((_, key), curve) in itertools.product(study.at_utility, curves.items()):
        labels = {**curve[0].labels, "strength": f"for utility {utility:g}"}
        between = Interpolated(labels, curve[0].finished, utility=utility)
        by_strength = sorted(curve, key=lambda line: line.finished.cell.place)
        for pair in itertools.pairwise([*undefended.get(key, []), *by_strength]):
            for seed in sorted(pair[0].by_seed.keys() & pair[1].by_seed.keys() - between.neighbours.keys()):
                weaker, stronger = (line.finished.results[seed].utility.value for line in pair)
                merit = pair[0].finished.results[seed].utility.merit
                if (
                    weaker is not None
                    and stronger is not None
                    and merit(stronger) <= merit(utility) <= merit(weaker)
                ):
                    share = (weaker - utility) / (weaker - stronger or 1)
                    between.neighbours[seed] = [(pair[0], 1 - share), (pair[1], share)]
                    between.by_seed[seed] = [row for line in pair for row in line.by_seed[seed]]
        yield between


def _scores(rows: Sequence[AttackResult], metric: str, chance: bool) -> list[float | None]:
    # A round that a later round's score pools is not an independent sample.
    pooled = {
        (row.client, number) for row in rows for number in row.outcome.pooled_rounds if number != row.round
    }
    return [
        row.chance_of(metric) if chance else row.score(metric)
        for row in rows
        if (row.client, row.round) not in pooled
    ]
