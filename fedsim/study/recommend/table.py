"""The ranked table, the Pareto plot and the answer."""

from collections.abc import Sequence
from typing import Any

from scipy.stats import binomtest

from fedsim.scoring.doubts import TOLERATED_AUC
from fedsim.scoring.findings import counted_once, total
from fedsim.store.plots import Plot, Series
from fedsim.store.results import INCONCLUSIVE, Results
from fedsim.store.rows import Membership
from fedsim.study.recommend.search import Trial, verdict_of
from fedsim.study.summary import Summary

_LARGE_COST = 10
_CAPTION = (
    "Settings without a leak come first, and then those that did better on the dev split. Utility is on the"
    " test split, from 0 to 100, with the 95% interval of a share of its records. The AUC is the most exposed"
    " client's, with its 95% interval: 0.5 is guessing, and at 1 the server can tell every record that was"
    " used."
)


def summarise(trials: Sequence[Trial], recommended: Trial | None, skipped: Sequence[str]) -> Summary:
    ranked = sorted(trials, key=lambda each: (each is not recommended, not each.passes, -each.dev_utility))
    figures = [_figures(each, each is recommended) for each in ranked]
    rows = [
        [
            *(own[key] for key in ("defense", "strength", "lr")),
            *(_with_interval(own, key, digits) for key, digits in (("utility", 1), ("auc", 2))),
            *(own[key] for key in ("confirmed", "verdict", "remarks")),
        ]
        for own in figures
    ]
    headings = ["defense", "strength", "lr", "utility", "AUC", "records confirmed", "verdict", "remarks"]
    return Summary(
        _answer(trials, recommended), headings, rows, figures, " ".join([_CAPTION, *skipped]), _plots(figures)
    )


def _most_exposed(results: Results) -> Membership | None:
    return max(
        (row.membership for row in results.attacks if row.membership), key=lambda own: own.auc, default=None
    )


def _figures(trial: Trial, is_recommended: bool) -> dict[str, Any]:
    results, own = trial.results, _most_exposed(trial.results)
    tested, utility = (
        sum((client.records or {}).get("test", 0) for client in results.clients),
        results.utility.value,
    )
    share = (
        binomtest(round(utility * tested / 100), tested).proportion_ci(method="wilson")
        if tested and utility is not None
        else None
    )
    findings = counted_once(each.findings["membership"] for each in results.verdicts)
    confirmed = total(filter(None, (each.records for each in findings)))
    doubts = [each.reasons[0] for each in results.verdicts if each.verdict == INCONCLUSIVE]
    remarks = {
        "recommended": is_recommended,
        f"on a fresh seed: {trial.repeat and verdict_of(trial.repeat)}": bool(trial.repeat),
        "the run failed": results.status != "complete",
        "".join(doubts[:1]): verdict_of(results) == INCONCLUSIVE and bool(doubts),
    }
    return {
        **trial.cell.labels,
        "dev_utility": results.utility.dev,
        "utility": utility,
        "utility_low": share and 100 * share.low,
        "utility_high": share and 100 * share.high,
        "auc": own and own.auc,
        "auc_low": own and own.auc_interval[0],
        "auc_high": own and own.auc_interval[1],
        "confirmed": f"{confirmed.exposed} of {confirmed.of}" if confirmed.of else "–",
        "verdict": verdict_of(results),
        "remarks": "; ".join(remark for remark, holds in remarks.items() if holds),
    }


def _with_interval(figures: dict[str, Any], key: str, digits: int) -> str:
    value, low, high = (figures[key + ending] for ending in ("", "_low", "_high"))
    return "–" if low is None else f"{value:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def _answer(trials: Sequence[Trial], recommended: Trial | None) -> str:
    if recommended is None:
        return (
            f"None of the {len(trials)} settings that were tried got `no leak found` on two seeds, so"
            " there is nothing to recommend."
        )
    own, first = recommended.results.utility, trials[0].results.utility
    answer = f"Recommended: {recommended.cell.title}. It showed no leak, and none on a fresh seed."
    if own.value is not None and first.value is not None:
        answer += (
            f" Its {own.metric} is {own.value:.1f}, against {first.value:.1f} for the job as configured."
        )
        if first.value - own.value > _LARGE_COST:
            answer += " That is a large cost: check that the model still beats guessing."
    bounds = [row.membership.auc_at_most for row in recommended.results.attacks if row.membership]
    answer += f" The test rules out an AUC above {max(bounds):.2f}."
    answer += " Capture more rounds to narrow that margin." * (max(bounds) > TOLERATED_AUC)
    return answer


def _plots(figures: Sequence[dict[str, Any]]) -> list[Plot]:
    known = sorted(
        (own for own in figures if None not in (own["utility"], own["auc"])), key=lambda own: own["auc"]
    )
    if not known:
        return []
    series = []
    for name in dict.fromkeys(own["defense"] for own in known):
        points = [own for own in known if own["defense"] == name]
        x, y = ([own[key] for own in points] for key in ("utility", "auc"))
        series.append(
            Series(label=name, x=x, y=y, margins=[(own["auc_high"] - own["auc_low"]) / 2 for own in points])
        )
    ends = [pick(own["utility"] for own in known) for pick in (min, max)]
    return [
        Plot(
            name="pareto",
            title="What each defense costs and hides",
            x_label="Utility on the test split",
            y_label="Membership AUC",
            series=[*series, Series(label="guessing", x=ends, y=[0.5, 0.5], reference=True)],
            pareto=True,
            y_top=1,
        )
    ]
