"""The decision: `leaks`, `no leak found` or `inconclusive`, for each client and observer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fedsim.decision.findings import Exposure, exposures
from fedsim.decision.leaks import margin, p_value_of
from fedsim.decision.policy import POLICY, Policy
from fedsim.decision.reasons import Cause, Reason, reasons_against
from fedsim.store.attack_result import SERVER, AttackResult
from fedsim.store.results import INCONCLUSIVE, LEAKS, NO_LEAK_FOUND, Answer, Harm

# An observer and a client.
Subject = tuple[str, str]


@dataclass(frozen=True)
class Decision:
    answer: Answer
    # The attack that shows the gravest leak.
    leak: AttackResult | None
    # Why there may be a leak, or a larger one, than the scores show.
    reasons: list[Reason]
    # The smallest of its tests', corrected for their number.
    p_value: float | None
    exposures: dict[Harm, Exposure | None]
    # All that it was decided on.
    results: Sequence[AttackResult]


def decide(results: Sequence[AttackResult], policy: Policy = POLICY) -> Decision:
    """The verdict on one client and observer, from the arguments alone.

    Args:
        results: Every attack on every update of one client, as one observer saw them, from `mark_leaks`.
        policy: The thresholds.
    """
    # Poisson sampling may draw an empty batch, which tests nothing.
    results = [each for each in results if not each.size or each.size.tokens]
    by_round = defaultdict(list)
    for result in results:
        by_round[result.round].append(result)
    reasons = [reason for update in by_round.values() for reason in reasons_against(update, policy)]
    if not results:
        reasons = [Reason(Cause.NOTHING_ATTACKED)]
    leak = max((each for each in results if each.leak), key=lambda each: _gravity(each, policy), default=None)
    tested = [each for each in results if each.evidence and each.evidence.p_value is not None]
    return Decision(
        answer=LEAKS if leak else INCONCLUSIVE if reasons else NO_LEAK_FOUND,
        leak=leak,
        reasons=reasons,
        p_value=min((p_value_of(each, policy) for each in tested), default=None),
        exposures=exposures(results, policy),
        results=results,
    )


def decide_all(
    results: Sequence[AttackResult], clients: Sequence[str] = (), policy: Policy = POLICY
) -> dict[Subject, Decision]:
    """The clients of a mean share its results. Each of `clients` gets a decision, attacked or not."""
    by_subject: dict[Subject, list[AttackResult]] = {(SERVER, name): [] for name in clients}
    for result in results:
        for name in result.update.contributors:
            by_subject.setdefault((result.update.observer, name), []).append(result)
    return {subject: decide(subject_results, policy) for subject, subject_results in by_subject.items()}


def _gravity(result: AttackResult, policy: Policy) -> tuple[float, ...]:
    """An honest server's finding comes first, since it holds against more people."""
    kind = ("membership", "tokens", "text").index(result.leak or "")
    margins = margin(result, "rougeL", policy), margin(result, "auc", policy)
    return not result.update.tampered, kind, result.kind == result.leak, *margins
