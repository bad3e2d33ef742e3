"""Which attacks show a leak, and of what kind. docs/verdicts.md gives the rules."""

from collections import Counter
from collections.abc import Sequence

from scipy.stats import hypergeom

from fedsim.decision.policy import POLICY, Policy
from fedsim.store.attack_result import AttackResult
from fedsim.store.evidence import Kind, MembershipEvidence


def mark_leaks(results: Sequence[AttackResult], policy: Policy = POLICY) -> list[AttackResult]:
    """Each result with its `leak`, after a Bonferroni correction for all the tests on its clients."""

    def subjects(result: AttackResult) -> list[tuple[str, str]]:
        return [(result.update.observer, name) for name in result.update.contributors]

    tests = Counter[tuple[str, str]]()
    for result in results:
        tests.update(dict.fromkeys(subjects(result), bool(result.evidence) + bool(result.linking)))
    counted = (
        result.model_copy(update={"tests": max(1, *(tests[each] for each in subjects(result)))})
        for result in results
    )
    return [result.model_copy(update={"leak": _leak_in(result, policy)}) for result in counted]


def corrected(result: AttackResult, p_value: float | None) -> float:
    return 1.0 if p_value is None else min(1.0, p_value * result.tests)


def confirmed_p_value(test: MembershipEvidence, policy: Policy) -> float:
    """How often shuffled scores confirm as many records as the best test did, corrected for the baselines.

    An AUC is an average, and can hide a few members at the very top. To confirm k records while j unused ones
    are accused, the first k + j of the ranking must hold at most j unused ones.
    """
    accused = int(policy.false_positive_rate * test.non_members)
    confirmed = round(test.members * max(each.tpr_at_1pct_fpr for each in test.tests))
    p_value = hypergeom.cdf(accused, test.members + test.non_members, test.non_members, confirmed + accused)
    return min(1.0, len(test.tests) * float(p_value))


def p_value_of(result: AttackResult, policy: Policy) -> float:
    """Corrected for all tests on the client."""
    p_value = corrected(result, result.evidence.p_value if result.evidence else None)
    # In a mean, members are compared within their own client, which a count over all of them would not do.
    if (test := result.membership) and len(result.update.contributors) == 1:
        return min(p_value, corrected(result, confirmed_p_value(test, policy)))
    return p_value


def margin(result: AttackResult, score: str, policy: Policy) -> float:
    value, chance = result.score(score), result.chance_of(score)
    if value is None:
        return 0.0
    return value - (policy.assumed_chance[score] if chance is None else chance)


def text_score(result: AttackResult, policy: Policy) -> str | None:
    """The first score that is far enough above chance to call the output text."""
    return next(
        (score for score, least in policy.text_margins.items() if margin(result, score, policy) >= least),
        None,
    )


def is_significant(result: AttackResult, policy: Policy) -> bool:
    test = result.membership
    # Where the two sides differ by themselves, the attack has to beat the test that shows it.
    if test and test.unlike and test.auc_interval[0] <= (test.blind_auc or 0):
        return False
    return p_value_of(result, policy) <= policy.false_alarm_rate


def links(result: AttackResult, policy: Policy) -> bool:
    return bool(result.linking and corrected(result, result.linking.p_value) <= policy.false_alarm_rate)


def _leak_in(result: AttackResult, policy: Policy) -> Kind | None:
    if result.evidence is None:
        return result.kind if result.is_certified and result.size is None else None
    if not (
        is_significant(result, policy)
        or result.evidence.proven
        or _is_too_good_for_a_guess(result, policy)
        or links(result, policy)
    ):
        return None
    return "tokens" if result.text and not text_score(result, policy) else result.kind


def _is_too_good_for_a_guess(result: AttackResult, policy: Policy) -> bool:
    """For a client with too few records to reach a significant p-value."""
    evidence, unique = result.evidence, result.words and result.words.unique_tokens
    if not evidence or not evidence.few_records:
        return False
    # Among few records a guess is often right, so an attack that may know them needs long odds too.
    if not result.method.knows_no_records and corrected(result, evidence.p_value) > policy.rare_guess_p:
        return False
    is_rare = evidence.p_value is not None and evidence.p_value <= policy.nearly_whole_p
    return bool(
        evidence.above_noise
        or (unique and corrected(result, unique.p) <= policy.false_alarm_rate)
        or (is_rare and text_score(result, policy))
    )
