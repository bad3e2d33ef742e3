"""The ranked table, the Pareto plot and the answer."""

import math
from collections.abc import Sequence
from typing import Any

from scipy.stats import binomtest

from fedsim.decision.policy import POLICY
from fedsim.report.privacy import spent
from fedsim.report.utility import beside_baseline, metric_name
from fedsim.report.wording import number
from fedsim.store.evidence import Count, MembershipEvidence
from fedsim.store.plots import Plot, Series
from fedsim.store.results import INCONCLUSIVE, Finding, Results
from fedsim.study.recommend.search import Trial, verdict_of
from fedsim.study.summary import Summary

_CAPTION = (
    "Settings without a leak come first, and then those that did better on the dev split. Utility is on the"
    " test split, from 0 to 100, with the 95% interval of a share of its records. The trivial baseline is the"
    " better of one answer for every record and the untrained model. The AUC is the most exposed"
    " client's, with its 95% interval: 0.5 is guessing, and at 1 the server can tell every record that was"
    " used."
)


def summarise(trials: Sequence[Trial], recommended: Trial | None, skipped: Sequence[str]) -> Summary:
    ranked = sorted(trials, key=lambda each: (each is not recommended, not each.passes, -each.dev_utility))
    figures = [_figures(each, each is recommended) for each in ranked]
    beside = {"trivial_baseline": "trivial baseline", "macro_f1": "macro-F1"}
    beside = {key: name for key, name in beside.items() if any(own[key] is not None for own in figures)}
    rows = [
        [
            *(own[key] for key in ("defense", "strength", "lr")),
            _with_interval(own, "utility", 1),
            *(number(own[key]) for key in beside),
            _with_interval(own, "auc", 2),
            *(own[key] for key in ("confirmed", "verdict", "remarks")),
        ]
        for own in figures
    ]
    headings = [
        "defense",
        "strength",
        "lr",
        "utility",
        *beside.values(),
        "AUC",
        "records confirmed",
        "verdict",
        "remarks",
    ]
    return Summary(
        _answer(trials, recommended), headings, rows, figures, " ".join([_CAPTION, *skipped]), _plots(figures)
    )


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
        if tested and utility is not None
        else None
    )
    findings = Finding.counted_once(each.findings["membership"] for each in results.verdicts)
    confirmed = Count.total(filter(None, (each.records for each in findings)))
    reasons = [each.reasons[0] for each in results.verdicts if each.verdict == INCONCLUSIVE]
    remarks = {
        "recommended": is_recommended,
        f"on a fresh seed: {trial.repeat and verdict_of(trial.repeat)}": bool(trial.repeat),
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
    sentences = []
    if trials and trials[0].results.status == "complete" and not trials[0].learns:
        sentences.append(
            f"The job as configured does not beat the trivial baseline: its {_utility(trials[0])}. Train"
            " longer, or change the learning rate."
        )
    if recommended is None:
        sentences.append(
            f"None of the {len(trials)} settings that were tried both got `no leak found` on two seeds and"
            " beat the trivial baseline, so there is nothing to recommend."
        )
        if passing := sum(each.passes for each in trials):
            sentences.append(f"The {passing} that showed no leak learnt nothing.")
        return " ".join(sentences)
    results, first = recommended.results, trials[0].results.utility
    bound = max(row.membership.auc_at_most for row in results.attacks if row.membership)
    sentences += [
        f"Recommended: {recommended.cell.title}. It showed no leak, and none on a fresh seed.",
        f"Its {_utility(recommended)}, against {beside_baseline(first)} for the job as configured.",
        f"The test rules out an AUC above {bound:.2f}.",
    ]
    if bound > POLICY.tolerated_auc:
        sentences.append("Capture more rounds to narrow that margin.")
    if accounts := [client.privacy for client in results.clients if client.privacy]:
        worst = max(accounts, key=lambda each: math.inf if each.epsilon is None else each.epsilon)
        sentences.append(f"It spends {spent(worst, fixed_seed=False)}.")
    sentences.append("All of this assumes a secret private seed, which recommended.yaml draws at random.")
    return " ".join(sentences)


def _utility(trial: Trial) -> str:
    utility, split = trial.results.utility, "dev" if trial.results.utility.test is None else "test"
    sentence = f"{metric_name(utility)} is {beside_baseline(utility, split)}"
    level = trial.baseline.level(utility, split)
    return (
        f"{sentence}, and the untrained model's {level:.1f}"
        if level > getattr(utility.trivial, split, 0)
        else sentence
    )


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
