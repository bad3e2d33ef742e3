"""From a study's runs to its table."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fedsim.store.evidence import ALL_METRICS, MEMBERSHIP_METRICS
from fedsim.store.plots import Plot
from fedsim.study.charts import plots_of
from fedsim.study.lines import UTILITY, Finished, Line, at_equal_utility, lines_of, top_of, worst_of
from fedsim.study.schema import Study


@dataclass(frozen=True)
class Summary:
    answer: str
    headings: list[str]
    # As people read them, and as plain numbers for the CSV file.
    rows: list[list[str]]
    figures: list[dict[str, str | float | None]]
    caption: str
    plots: list[Plot]


def summarise(study: Study, finished: Sequence[Finished], by_attack: bool = True) -> Summary:
    """Without `by_attack`, a setting has one row, with the highest score of any attack."""
    lines = [line for each in finished for line in lines_of(study, each)]
    labels = list(dict.fromkeys([*(key for each in finished for key in each.cell.labels), *study.split_by]))
    labels += ["attack"] if by_attack else []
    utility = [UTILITY] if any(line.score(UTILITY) for line in lines) else []
    rows: list[list[str]] = []
    figures: list[dict[str, str | float | None]] = []
    groups = defaultdict(list)
    for line in (*lines, *at_equal_utility(study, lines)):
        groups[tuple(line.labels.get(key, "") for key in labels)].append(line)
    for names, group in groups.items():
        named, batches = dict(zip(labels, names, strict=True)), max(line.batches for line in group)
        numbers = {
            metric: max((_numbers(study, line, metric) for line in group), key=_mean)
            for metric in (*utility, *study.metrics)
        }
        remarks = (remark for line in group for remark in line.remarks(study).split("; ") if remark)
        ending = {
            "verdict": worst_of(line.verdict for line in group),
            "remarks": "; ".join(dict.fromkeys(remarks)),
        }
        cells = [_cell(own, 2 if metric in MEMBERSHIP_METRICS else 1) for metric, own in numbers.items()]
        rows.append([*named.values(), str(batches), *cells, *ending.values()])
        flat = {metric + suffix: value for metric, own in numbers.items() for suffix, value in own.items()}
        figures.append({**named, "batches": batches, **flat, **ending})
    caption = (
        "Means from 0 to 100, each with its 95% interval over batches and training seeds, and the"
        " chance level in (round) brackets."
    )
    caption += " For utility, that is the trivial baseline." if utility else ""
    if any(metric in MEMBERSHIP_METRICS for metric in study.metrics):
        caption += " Scores of membership run from 0 to 1."
    caption += f" Figures in [square] brackets are from {study.published.source}." if study.published else ""
    headings = [
        *labels,
        "batches",
        *utility,
        *(ALL_METRICS[metric] for metric in study.metrics),
        "verdict",
        "remarks",
    ]
    plots = [plot for settings in study.plots for plot in plots_of(study, settings, lines)]
    return Summary(_answer(study, lines, finished), headings, rows, figures, caption, plots)


def _numbers(study: Study, line: Line, metric: str) -> dict[str, float | None]:
    """By the ending of their column in the CSV file."""
    own = line.score(metric)
    low, high = (own.interval(top_of(metric)) if own else None) or (None, None)
    chance = line.score(metric, chance=True)
    numbers = {"": own and own.mean, "_margin": own and own.margin, "_chance": chance and chance.mean}
    if metric != UTILITY:
        numbers["_published"] = line.published(study, metric)
    return {**numbers, "_low": low, "_high": high}


def _mean(numbers: dict[str, float | None]) -> float:
    return -math.inf if numbers[""] is None else numbers[""]


def _cell(numbers: dict[str, float | None], digits: int) -> str:
    mean, low, high, chance = (numbers.get(ending) for ending in ("", "_low", "_high", "_chance"))
    text = "–" if mean is None else f"{mean:.{digits}f}"
    text += "" if low is None else f", {low:.{digits}f} to {high:.{digits}f}"
    text += "" if mean is None or chance is None else f" ({chance:.{digits}f})"
    return text + ("" if (published := numbers.get("_published")) is None else f" [{published:g}]")


def _answer(study: Study, lines: Sequence[Line], finished: Sequence[Finished]) -> str:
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
    if leaking < len(finished):
        answer += " Where none did, that shows only that these attacks failed."
    return answer
