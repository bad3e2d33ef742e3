"""The ranked table and the plots."""

from collections.abc import Sequence
from typing import Any

from scipy.stats import binomtest

from fedsim.report.utility import metric_name
from fedsim.report.wording import number
from fedsim.store.evidence import Count, MembershipEvidence
from fedsim.store.plots import Plot, Series
from fedsim.store.results import INCONCLUSIVE, NO_LEAK_FOUND, PASSING, Finding, Results
from fedsim.study.recommend.advice import advice, against_server, split_of
from fedsim.study.recommend.choice import Choice, Trial, verdict_of
from fedsim.study.summary import Summary

_CAPTION = (
    "Settings that pass come first. Utility is on the test split, from 0 to 100, or a perplexity."
    " The trivial baseline is the"
    " better of one answer for every record and the untrained model. Risk is how many of 100 people can be"
    " confirmed at 1% false alarms, at the most exposed client: as measured, and its proved ceiling."
    " Intervals are at 95%."
)


def summarise(choice: Choice, skipped: Sequence[str]) -> Summary:
    best = choice.recommended
    ranked = sorted(
        choice.trials, key=lambda each: (each is not best, each.verdict not in PASSING, -each.dev_utility)
    )
    figures = [_figures(each, each is best) for each in ranked]
    beside = {"trivial_baseline": "trivial baseline", "macro_f1": "macro-F1"}
    beside = {key: name for key, name in beside.items() if any(own[key] is not None for own in figures)}
    rows = [
        [
            own["defense"],
            own["strength"],
            _with_interval(own, "utility", 1),
            *(number(own[key]) for key in beside),
            _with_interval(own, "risk", 0),
            "none" if own["ceiling"] is None else f"{own['ceiling']:g}",
            own["verdict"],
            own["remarks"],
        ]
        for own in figures
    ]
    headings = ["defense", "strength", "utility", *beside.values(), "risk", "ceiling", "verdict", "remarks"]
    caption, plots = " ".join([_CAPTION, *skipped]), [*_limit_plot(choice), *_pareto_plot(figures)]
    return Summary(advice(choice), headings, rows, figures, caption, plots)


def _most_exposed(results: Results) -> MembershipEvidence | None:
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
        if tested and utility is not None and not results.utility.is_perplexity
        else None
    )
    findings = Finding.counted_once(each.findings["membership"] for each in results.verdicts)
    confirmed = Count.total(filter(None, (each.records for each in findings)))
    reasons = [each.reasons[0] for each in results.verdicts if each.verdict == INCONCLUSIVE]
    line = against_server(results)
    risk, guarantee = line.risk, line.guarantee
    remarks = {
        "recommended": is_recommended,
        f"on a fresh seed: {trial.repeat and verdict_of(trial.repeat)}": bool(trial.repeat),
        "not proved": trial.verdict == NO_LEAK_FOUND,
        "does not beat the trivial baseline": not trial.learns,
        "the run failed": results.status != "complete",
        "".join(reasons[:1]): verdict_of(results) == INCONCLUSIVE and bool(reasons),
    }
    return {
        **trial.cell.labels,
        "dev_utility": results.utility.dev,
        "utility": utility,
        "utility_low": share and 100 * share.low,
        "utility_high": share and 100 * share.high,
        "trivial_baseline": None if utility is None else trial.baseline.level(results.utility),
        "macro_f1": results.utility.macro_f1 and results.utility.macro_f1.test,
        "risk": risk and risk.measured,
        "risk_low": risk and risk.interval[0],
        "risk_high": risk and risk.interval[1],
        "ceiling": guarantee and guarantee.ceiling,
        "auc": own and own.auc,
        "auc_low": own and own.auc_interval[0],
        "auc_high": own and own.auc_interval[1],
        "confirmed": f"{confirmed.exposed} of {confirmed.of}" if confirmed.of else "–",
        "verdict": verdict_of(results),
        "remarks": "; ".join(remark for remark, holds in remarks.items() if holds),
    }


def _with_interval(figures: dict[str, Any], key: str, digits: int) -> str:
    value, low, high = (figures[key + ending] for ending in ("", "_low", "_high"))
    if low is None:
        return "–" if value is None else f"{value:.{digits}f}"
    return f"{value:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def _limit_plot(choice: Choice) -> list[Plot]:
    if not choice.plotted:
        return []
    utility = choice.plotted.results.utility
    split = split_of(utility)
    scores = {limit: getattr(each, split) for limit, each in sorted(choice.by_limit.items())}
    scores = {limit: score for limit, score in scores.items() if score is not None}
    if not scores:
        return []
    series = [Series(label=choice.plotted.cell.labels["defense"], x=list(scores), y=list(scores.values()))]
    if (score := scores.get(choice.risk_limit)) is not None:
        series.append(Series(label="your limit", x=[choice.risk_limit], y=[score]))
    ends = [min(scores), max(scores)]
    if (full := getattr(choice.trials[0].results.utility, split, None)) is not None:
        series.append(Series(label="as configured", x=ends, y=[full, full]))
    trivial = choice.plotted.baseline.level(utility, split)
    series.append(Series(label="trivial baseline", x=ends, y=[trivial, trivial], reference=True))
    return [
        Plot(
            name="limit",
            title="What a looser limit buys",
            x_label="risk_limit: of 100 people, the most that can be confirmed",
            y_label=f"Held-out {metric_name(utility)}, one run each",
            series=series,
            log_x=True,
        )
    ]


def _pareto_plot(figures: Sequence[dict[str, Any]]) -> list[Plot]:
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
