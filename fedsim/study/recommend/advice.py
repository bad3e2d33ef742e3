"""The answer in three lines: what to use, what it costs, and what risk remains."""

from fedsim.report.approval import Line, measured
from fedsim.report.privacy import spent
from fedsim.report.utility import metric_name
from fedsim.store.attack_result import SERVER
from fedsim.store.results import PASSING, WITHIN_LIMIT, Results, Utility
from fedsim.study.recommend.choice import Choice, Trial


def against_server(results: Results) -> Line:
    return Line(SERVER, list(results.verdicts))


def split_of(utility: Utility) -> str:
    return "dev" if utility.test is None else "test"


def advice(choice: Choice) -> str:
    trials, best = choice.trials, choice.recommended
    lines = []
    if trials and trials[0].results.status == "complete" and not trials[0].learns:
        lines.append(
            f"The job as configured does not beat the trivial baseline: {_utility(trials[0], None)} Train"
            " longer, or change the learning rate."
        )
    if best is None:
        return "\n".join([*lines, _why_none(choice)])
    proved = f"It is within the limit of {choice.risk_limit:g}."
    unproved = "It got `no leak found` on two seeds, and no proved setting beats the trivial baseline."
    return "\n".join(
        [
            f"Use: {best.cell.title}. {proved if best.verdict == WITHIN_LIMIT else unproved}",
            f"Cost: {_utility(best, None if best is trials[0] else trials[0].results.utility)}",
            f"Risk: {_risk(best.results)}",
            *lines,
            f"Choosing among these {len(trials)} settings used private data, and is itself outside the"
            " guarantee. So are the figures here. recommended.yaml draws a secret private seed.",
        ]
    )


def _utility(trial: Trial, configured: Utility | None) -> str:
    utility = trial.results.utility
    split = split_of(utility)
    value, full = getattr(utility, split), getattr(configured, split, None)
    against = "" if full is None else f", against {full:.1f} for the job as configured"
    return (
        f"{metric_name(utility)} is {value:.1f}{against}. The trivial baseline is"
        f" {trial.baseline.level(utility, split):.1f}."
    )


def _risk(results: Results) -> str:
    line = against_server(results)
    found = f" The audit confirmed {measured(line.risk)}." if line.risk else ""
    if not line.guarantee:
        return f"nothing is proved, and a stronger attack may confirm any number of 100 people.{found}"
    return (
        f"of 100 people, no attack can confirm more than {line.guarantee.ceiling:g} at 1% false alarms"
        f" ({spent(line.guarantee, fixed_seed=False)}).{found}"
    )


def _why_none(choice: Choice) -> str:
    sentences = [
        f"None of the {len(choice.trials)} settings that were tried both passed and beat the trivial"
        " baseline, so there is nothing to recommend."
    ]
    if passing := sum(each.verdict in PASSING for each in choice.trials):
        sentences.append(f"The {passing} that passed learnt nothing.")
    if choice.by_limit:
        sentences.append("The plot shows what a looser `risk_limit` would buy. More records help too.")
    return " ".join(sentences)
