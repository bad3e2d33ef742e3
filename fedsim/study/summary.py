"""From a study's runs to its table and plots."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedsim.scoring.verdict import judge
from fedsim.store.plots import Plot, Series
from fedsim.store.results import INCONCLUSIVE, LEAKS, NO_LEAK_FOUND, Results
from fedsim.store.rows import ALL_METRICS, MEMBERSHIP_METRICS, Row
from fedsim.study.grid import Cell
from fedsim.study.intervals import Estimate, estimate
from fedsim.study.schema import PlotSettings, Study

_UTILITY = "utility"
_LEAKED: dict[str | None, str] = {"tokens": " tokens", "membership": " membership"}


@dataclass
class Finished:
    cell: Cell
    # One for each seed.
    results: list[Results]
    # Whether the search for a strength settled on it.
    chosen: bool = False

    @property
    def dev_utility(self) -> float | None:
        values = [dev for results in self.results if (dev := results.utility.dev) is not None]
        return statistics.fmean(values) if values and len(values) == len(self.results) else None


@dataclass(frozen=True)
class Summary:
    answer: str
    headings: list[str]
    # As people read them, and as plain numbers for the CSV file.
    rows: list[list[str]]
    figures: list[dict[str, Any]]
    caption: str
    plots: list[Plot]


@dataclass
class _Line:
    labels: dict[str, str]
    finished: Finished
    by_seed: dict[int, list[Row]] = field(default_factory=lambda: defaultdict(list))

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.by_seed.values() for row in rows]

    def score(self, metric: str, chance: bool = False) -> Estimate | None:
        if metric == _UTILITY:
            return estimate([[results.utility.value] for results in self.finished.results])
        return estimate(
            [
                [row.chance_of(metric) if chance else row.score(metric) for row in rows]
                for rows in self.by_seed.values()
            ]
        )

    def published(self, study: Study, metric: str) -> float | None:
        """A row that names no attack is a mean over the paper's, and stands beside each of ours."""
        for row in study.published.rows if study.published else ():
            named = {key: str(value) for key, value in row.items() if key not in ALL_METRICS}
            if metric in row and all(self.labels.get(key) == value for key, value in named.items()):
                return float(row[metric])
        return None

    @property
    def verdict(self) -> str:
        """The gravest among the captures of this line, judged by all attacks on each."""
        found = set()
        for seed, own in self.by_seed.items():
            captures = {(row.client, row.round) for row in own}
            rows = [row for row in self.finished.results[seed].attacks if (row.client, row.round) in captures]
            found |= {each.verdict + _LEAKED.get(each.leak, "") for each in judge([], rows)}
        gravest_first = [LEAKS, *(LEAKS + what for what in _LEAKED.values()), INCONCLUSIVE, NO_LEAK_FOUND]
        return min(found, key=gravest_first.index, default=INCONCLUSIVE)

    def remarks(self, study: Study) -> str:
        rows = self.rows
        marks = {
            f"strongest that keeps {study.keep_utility or 0:.0%}": self.finished.chosen,
            "not applicable": any(row.status == "not_applicable" for row in rows),
            "failed": any(row.status == "failed" for row in rows),
            "reduced budget": any(row.cut_short for row in rows),
            "known to be weak here": any(
                row.weaknesses or (row.reach and (row.tokens or 0) > row.reach.tokens) for row in rows
            ),
            "non-adaptive": any(row.status == "ok" and not row.adaptive for row in rows),
            "tampered model, not honest-but-curious": any(row.tampered for row in rows),
            f"given {' and '.join(rows[0].knowledge)}": bool(rows[0].knowledge),
        }
        return "; ".join(mark for mark, holds in marks.items() if holds)


def summarise(study: Study, finished: Sequence[Finished]) -> Summary:
    lines = [line for each in finished for line in _lines(study, each)]
    labels = list(
        dict.fromkeys([*(key for each in finished for key in each.cell.labels), *study.split_by, "attack"])
    )
    utility = [_UTILITY] * any(line.score(_UTILITY) for line in lines)
    rows, figures = [], []
    for line in lines:
        named, count = (
            {key: line.labels.get(key, "") for key in labels},
            sum(row.scored for row in line.rows),
        )
        cells: list[str] = []
        numbers: dict[str, Any] = {}
        for metric in (*utility, *study.metrics):
            own, paper = line.score(metric), line.published(study, metric)
            chance = None if metric == _UTILITY else line.score(metric, chance=True)
            cells.append(_cell(own, chance, paper, 2 if metric in MEMBERSHIP_METRICS else 1))
            numbers |= {metric: own and own.mean, f"{metric}_margin": own and own.margin}
            numbers |= (
                {}
                if metric == _UTILITY
                else {f"{metric}_chance": chance and chance.mean, f"{metric}_published": paper}
            )
        rows.append([*named.values(), str(count), *cells, line.verdict, line.remarks(study)])
        figures.append(
            {**named, "batches": count, **numbers, "verdict": line.verdict, "remarks": line.remarks(study)}
        )
    caption = (
        "Means from 0 to 100, ± half of a 95% interval over batches and training seeds, with the chance level"
        " in (round) brackets."
    )
    caption += " Scores of membership run from 0 to 1." * any(map(MEMBERSHIP_METRICS.get, study.metrics))
    caption += f" Figures in [square] brackets are from {study.published.source}." if study.published else ""
    headings = [
        *labels,
        "batches",
        *utility,
        *(ALL_METRICS[metric] for metric in study.metrics),
        "verdict",
        "remarks",
    ]
    plots = [plot for settings in study.plots for plot in _plots(study, settings, lines)]
    return Summary(_answer(study, lines, finished), headings, rows, figures, caption, plots)


def _lines(study: Study, finished: Finished) -> list[_Line]:
    lines: dict[tuple[str, ...], _Line] = {}
    own: dict[str, str]
    for seed, results in enumerate(finished.results):
        for row in results.attacks:
            own = {key: str(getattr(row, key)) for key in study.split_by}
            own["attack"] = row.id
            line = lines.setdefault(tuple(own.values()), _Line({**finished.cell.labels, **own}, finished))
            line.by_seed[seed].append(row)
    return list(lines.values())


def _cell(own: Estimate | None, chance: Estimate | None, published: float | None, digits: int) -> str:
    parts = ["–" if own is None else f"{own.mean:.{digits}f}"]
    parts += [f"± {own.margin:.{digits}f}"] if own and own.margin is not None else []
    parts += [f"({chance.mean:.{digits}f})"] if own and chance else []
    return " ".join([*parts, *([] if published is None else [f"[{published:g}]"])])


def _answer(study: Study, lines: Sequence[_Line], finished: Sequence[Finished]) -> str:
    leaking = sum(any(row.leak for results in each.results for row in results.attacks) for each in finished)
    answer = f"Some attack found a leak in {leaking} of {len(finished)} settings."
    metric = "rougeL" if "rougeL" in study.metrics else study.metrics[0]
    scored = [(own.mean, line) for line in lines if (own := line.score(metric))]
    if scored:
        value, line = max(scored, key=lambda pair: pair[0])
        chance = line.score(metric, chance=True)
        digits = 2 if metric in MEMBERSHIP_METRICS else 0
        answer += f" The highest {ALL_METRICS[metric]} is {value:.{digits}f}" + (
            f", against {chance.mean:.{digits}f} by chance" if chance else ""
        )
        answer += f", from {line.labels['attack']}" + (
            f" ({line.finished.cell.title})." if line.finished.cell.title else "."
        )
    return answer + " Where none did, that shows only that these attacks failed." * (leaking < len(finished))


def _plots(study: Study, settings: PlotSettings, lines: Sequence[_Line]) -> Iterator[Plot]:
    """One for each combination of the labels that it does not show."""
    trade_off = settings.x == _UTILITY
    shown = {"defense", "strength", "attack"} if trade_off else {settings.x, "attack"}
    shown |= {"strength"} if settings.x == "defense" else set()
    panels = defaultdict(list)
    for line in (
        line for line in lines if line.score(settings.y) and (not trade_off or line.score(_UTILITY))
    ):
        panels[", ".join(value for key, value in line.labels.items() if key not in shown)].append(line)
    for number, (panel, own) in enumerate(panels.items(), 1):
        series = list(_trade_off(settings.y, own) if trade_off else _by_attack(settings, own))
        numbers = [x for each in series for x in each.x if isinstance(x, float)]
        yield Plot(
            name=f"{settings.y}-by-{settings.x}" + f"-{number}" * (len(panels) > 1),
            title=study.title + f": {panel}" * bool(panel),
            x_label="Utility on the test split" if trade_off else settings.x,
            y_label=ALL_METRICS[settings.y] + " of the strongest attack" * trade_off,
            series=series,
            log_x=not trade_off and bool(numbers) and 0 < 8 * min(numbers) <= max(numbers),
            pareto=trade_off,
        )


def _series(label: str, points: Sequence[tuple[Any, Estimate | None]], reference: bool = False) -> Series:
    known = [(x, own) for x, own in points if own]
    margins = None if reference else [min(own.margin or 0, 100) for _, own in known]
    return Series(
        label=label,
        x=[x for x, _ in known],
        y=[own.mean for _, own in known],
        margins=margins,
        reference=reference,
    )


def _by_attack(settings: PlotSettings, lines: Sequence[_Line]) -> Iterator[Series]:
    numeric = all(line.labels.get(settings.x, "").replace(".", "", 1).isdecimal() for line in lines)

    def place(line: _Line) -> float | str:
        label = line.labels.get(settings.x, "none")
        return float(label) if numeric else f"{label}\n{line.labels.get('strength', '')}".strip()

    for attack in dict.fromkeys(line.labels["attack"] for line in lines):
        yield _series(
            attack,
            [(place(line), line.score(settings.y)) for line in lines if line.labels["attack"] == attack],
        )
    yield _series(
        "chance", list({place(line): line.score(settings.y, chance=True) for line in lines}.items()), True
    )


def _trade_off(metric: str, lines: Sequence[_Line]) -> Iterator[Series]:
    def mean(line: _Line, name: str = metric) -> float:
        own = line.score(name)
        return own.mean if own else 0.0

    strongest = {id(line.finished): line for line in sorted(lines, key=mean)}.values()
    for defense in dict.fromkeys(line.labels.get("defense", "none") for line in lines):
        own = sorted(
            (line for line in strongest if line.labels.get("defense", "none") == defense),
            key=lambda line: line.finished.cell.place,
        )
        yield _series(defense, [(mean(line, _UTILITY), line.score(metric)) for line in own])
    utilities, chance = [mean(line, _UTILITY) for line in lines], lines[0].score(metric, chance=True)
    yield _series("chance", [(min(utilities), chance), (max(utilities), chance)], True)
