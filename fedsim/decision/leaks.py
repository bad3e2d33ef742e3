"""Which attacks show a leak, and of what kind. docs/verdicts.md gives the rules."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from scipy.stats import hypergeom

from fedsim.decision.policy import POLICY, Policy
from fedsim.store.attack_result import SERVER, AttackResult
from fedsim.store.evidence import Kind, MembershipEvidence


def mark_leaks(results: Sequence[AttackResult], policy: Policy = POLICY) -> list[AttackResult]:
    """Each result with its `leak`. No other attack, and no later round, has a part in that."""

    def series(result: AttackResult) -> Iterator[tuple[object, ...]]:
        update = result.update
        return ((result.id, update.observer, update.summed, name) for name in update.contributors)

    scored = defaultdict(set)
    for result in (each for each in results if each.evidence):
        for key in series(result):
            scored[key].add(result.round)
    marked = []
    for result in results:
        place = 1 + max(sum(number < result.round for number in scored[key]) for key in series(result))
        counted = result.model_copy(update={"tests": _factor(result, place, policy)})
        marked.append(counted.model_copy(update={"leak": _leak_in(counted, policy)}))
    return marked


def _factor(result: AttackResult, place: int, policy: Policy) -> int:
    """`place` counts the rounds that this attack was scored on, up to this one."""
    kind = 1 if result.method.tests_membership else policy.text_factor
    observer = 1 if result.update.observer == SERVER else policy.observer_factor
    return kind * observer * (1 if place == 1 else policy.later_round_factor * place**2)


def corrected(result: AttackResult, p_value: float | None) -> float:
    return 1.0 if p_value is None else min(1.0, p_value * result.tests)


def count_p_value(found: int, members: int, others: int, policy: Policy) -> float:
    """How often shuffled scores confirm as many members.

    To confirm k of them while j unused people are accused, the first k + j must hold at most j unused ones.
    """
    accused = policy.threshold_rank(others) - 1
    return float(hypergeom.cdf(accused, members + others, others, found + accused))


def confirmed_p_value(test: MembershipEvidence, policy: Policy) -> float:
    """Of the best test's count, corrected for the baselines. It treats all as peers, so it is no proof."""
    found = round(test.members * max(each.tpr_at_1pct_fpr for each in test.tests))
    return min(1.0, len(test.tests) * count_p_value(found, test.members, test.non_members, policy))


def p_value_of(result: AttackResult) -> float:
    return corrected(result, result.evidence.p_value if result.evidence else None)


def linking_p_value(result: AttackResult, policy: Policy) -> float:
    return corrected(result, result.linking.p_value * policy.linking_factor if result.linking else None)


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
    return p_value_of(result) <= policy.false_alarm_rate


def links(result: AttackResult, policy: Policy) -> bool:
    return linking_p_value(result, policy) <= policy.false_alarm_rate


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
    """For a client with too few records to reach a significant p-value, or whose members all stand out."""
    evidence, unique = result.evidence, result.words and result.words.unique_tokens
    if not evidence or not (evidence.few_records or result.membership):
        return False
    # Among few records a guess is often right, so an attack that may know them needs long odds too.
    if not result.method.knows_no_records and corrected(result, evidence.p_value) > policy.rare_guess_p:
        return False
    if test := result.membership:
        is_far = test.above_noise and corrected(result, test.p_above_noise) <= policy.above_noise_p
        return is_far and not test.unlike
    is_rare = evidence.p_value is not None and evidence.p_value <= policy.nearly_whole_p
    return bool(
        evidence.above_noise
        or (unique and corrected(result, unique.p) <= policy.false_alarm_rate)
        or (is_rare and text_score(result, policy))
    )
