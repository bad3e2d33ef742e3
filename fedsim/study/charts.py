"""From the lines of a study's table to its plots."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fedsim.store.evidence import ALL_METRICS
from fedsim.store.plots import Plot, Series
from fedsim.study.intervals import Estimate
from fedsim.study.lines import UTILITY, Line, top_of
from fedsim.study.schema import PlotSettings, Study


def plots_of(study: Study, settings: PlotSettings, lines: Sequence[Line]) -> Iterator[Plot]:
    """One for each combination of the labels that it does not show."""
    trade_off = settings.x == UTILITY
    shown = {"defense", "strength", "attack"} if trade_off else {settings.x, "attack"}
    shown |= {"strength"} if settings.x == "defense" else set()
    shown |= {"lr"} if study.tune_lr else set()
    panels = defaultdict(list)
    for line in (line for line in lines if line.score(settings.y) and (not trade_off or line.score(UTILITY))):
        panels[", ".join(value for key, value in line.labels.items() if key not in shown)].append(line)
    for number, (panel, own) in enumerate(panels.items(), 1):
        series = list(_trade_off(settings.y, own) if trade_off else _by_attack(settings, own))
        numbers = [x for each in series for x in each.x if isinstance(x, float)]
        yield Plot(
            name=f"{settings.y}-by-{settings.x}" + (f"-{number}" if len(panels) > 1 else ""),
            title=f"{study.title}: {panel}" if panel else study.title,
            x_label="Utility on the test split" if trade_off else settings.x,
            y_label=ALL_METRICS[settings.y] + (" of the strongest attack" if trade_off else ""),
            series=series,
            log_x=not trade_off and bool(numbers) and 0 < 8 * min(numbers) <= max(numbers),
            pareto=trade_off,
            y_top=top_of(settings.y),
        )


def _series(label: str, points: Sequence[tuple[Any, Estimate | None]], reference: bool = False) -> Series:
    known = [(x, own) for x, own in points if own]
    margins = None if reference else [own.margin or 0 for _, own in known]
    return Series(
        label=label,
        x=[x for x, _ in known],
        y=[own.mean for _, own in known],
        margins=margins,
        reference=reference,
    )


def _by_attack(settings: PlotSettings, lines: Sequence[Line]) -> Iterator[Series]:
    numeric = all(line.labels.get(settings.x, "").replace(".", "", 1).isdecimal() for line in lines)

    def place(line: Line) -> float | str:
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


def _trade_off(metric: str, lines: Sequence[Line]) -> Iterator[Series]:
    def mean(line: Line, name: str = metric) -> float:
        own = line.score(name)
        return own.mean if own else 0.0

    strongest = {id(line.finished): line for line in sorted(lines, key=mean)}.values()
    for defense in dict.fromkeys(line.labels.get("defense", "none") for line in lines):
        own = sorted(
            (line for line in strongest if line.labels.get("defense", "none") == defense),
            key=lambda line: line.finished.cell.place,
        )
        yield _series(defense, [(mean(line, UTILITY), line.score(metric)) for line in own])
    utilities, chance = [mean(line, UTILITY) for line in lines], lines[0].score(metric, chance=True)
    yield _series("chance", [(min(utilities), chance), (max(utilities), chance)], True)
