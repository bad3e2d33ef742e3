"""Why the attacks' failure on an update would not show that it hides its text."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from fedsim.decision.leaks import confirmed_p_value, corrected, p_value_of, text_score
from fedsim.decision.policy import Policy
from fedsim.store.attack_result import AttackResult, Control
from fedsim.store.evidence import auc_error


class Cause(Enum):
    NOTHING_ATTACKED = auto()
    NO_TRUTH = auto()
    CRASHED = auto()
    PROOF_CONTRADICTED = auto()
    RIGHT_AMONG_FEW = auto()
    ABOVE_CHANCE = auto()
    FALSE_CLAIM = auto()
    MEMBERSHIP_UNTESTED = auto()
    MEMBERSHIP_LEAKS = auto()
    MEMBERSHIP_UNSCORED = auto()
    UNLIKE_CANDIDATES = auto()
    TOO_FEW_CANDIDATES = auto()
    TEXT_UNTESTED = auto()
    NO_RESULT = auto()
    NO_REACH = auto()
    TOO_MANY_TOKENS = auto()
    TOO_MANY_STEPS = auto()
    WRONG_SETTINGS = auto()
    CUT_SHORT = auto()
    WEAKNESS = auto()
    NOT_ADAPTIVE = auto()
    UNDEFENDED = auto()
    NO_CONTROL = auto()
    CONTROL_FAILED = auto()


class Reason(NamedTuple):
    cause: Cause
    # The attack that it is about, if any.
    result: AttackResult | None = None
    # The weakness, or the claim that is false.
    detail: str = ""


def reasons_against(results: Sequence[AttackResult], policy: Policy) -> list[Reason]:
    """`results` are all attacks on one update. With no reason, their failure counts."""
    if any(each.outcome.status == "ok" and each.size is None for each in results):
        return [Reason(Cause.NO_TRUTH)]
    general, leaks = list(_general(results, policy)), {each.leak for each in results} - {None}
    tests = [each for each in results if each.method.tests_membership]
    about_tests = [list(_about_membership(each, policy)) for each in tests]
    fair = [test for test, reasons in zip(tests, about_tests, strict=True) if not reasons]
    # Whoever can rebuild a record can confirm it, so a strong test of membership answers for text too.
    if not leaks and any(_is_powerful(test, policy) for test in fair):
        return general
    about_text = list(_about_text([each for each in results if not each.method.tests_membership]))
    if "text" in leaks or (not tests and (about_text or leaks)):
        return general + about_text
    if not tests:
        return [*general, Reason(Cause.MEMBERSHIP_UNTESTED)]
    if not fair:
        return general + about_tests[0] + about_text
    # With few candidates, a failure must have a cause: without noise, all of the signal is still there.
    if not about_text and any(test.outcome.noise_share >= policy.noise_dominates for test in fair):
        return general
    weak = [Reason(Cause.TOO_FEW_CANDIDATES, test) for test in fair if not _is_powerful(test, policy)]
    return general + weak + about_text


def _is_powerful(result: AttackResult, policy: Policy) -> bool:
    test = result.membership
    return bool(
        test
        and test.auc_at_most <= policy.tolerated_auc
        and auc_error(test.members, test.non_members) <= policy.largest_auc_error
    )


def _by_attack(results: Sequence[AttackResult]) -> list[list[AttackResult]]:
    names = dict.fromkeys(each.attack for each in results)
    return [[each for each in results if each.attack == name] for name in names]


def _general(results: Sequence[AttackResult], policy: Policy) -> Iterator[Reason]:
    for tries in _by_attack(results):
        failures = [each for each in tries if each.evidence and not each.leak]
        if all(each.outcome.status == "failed" for each in tries):
            yield Reason(Cause.CRASHED, tries[0])
        if any(each.is_certified for each in failures):
            yield Reason(Cause.PROOF_CONTRADICTED, tries[0])
        if any(text_score(each, policy) or _ranks_members_first(each, policy) for each in failures):
            yield Reason(Cause.RIGHT_AMONG_FEW, tries[0])
        elif any(shows_a_sign(each, policy) for each in failures):
            yield Reason(Cause.ABOVE_CHANCE, tries[0])
    for result in results:
        if result.control and result.control.false_claim:
            yield Reason(Cause.FALSE_CLAIM, result, result.control.false_claim)


def shows_a_sign(result: AttackResult, policy: Policy) -> bool:
    """A test of membership is not excused by the number of tests, unless it is strong enough to settle."""
    if not (test := result.membership):
        return p_value_of(result, policy) <= policy.sign_p
    if (
        test.auc_interval[1] < policy.inverted_auc
        or confirmed_p_value(test, policy) <= policy.sign_p
        or (result.linking and corrected(result, result.linking.p_value) <= policy.sign_p)
    ):
        return True
    if test.p_value is None:
        return False
    if result.outcome.noise_share < policy.noise_dominates:
        return test.p_value <= policy.noiseless_sign_p
    if _is_powerful(result, policy):
        return corrected(result, test.p_value) <= policy.sign_p
    return test.p_value <= policy.weak_test_sign_p


def _ranks_members_first(result: AttackResult, policy: Policy) -> bool:
    if not (test := result.membership):
        return False
    with_baselines = test.p_value is not None and test.p_value <= policy.noiseless_sign_p
    return (test.best_auc if with_baselines else test.auc) == 1


def _about_membership(result: AttackResult, policy: Policy) -> Iterator[Reason]:
    if result.leak:
        yield Reason(Cause.MEMBERSHIP_LEAKS, result)
    elif not result.membership:
        yield Reason(Cause.MEMBERSHIP_UNSCORED, result)
    else:
        if result.membership.unlike:
            yield Reason(Cause.UNLIKE_CANDIDATES, result)
        yield from _about_the_attack(result)
        yield from _about_the_control(result, bool(result.control and _tells_members(result.control, policy)))


def _tells_members(control: Control, policy: Policy) -> bool:
    is_significant = control.p_value is not None and control.p_value <= policy.sign_p
    return bool(control.leak) or is_significant or (control.auc or 0) >= policy.working_auc


def _about_text(results: Sequence[AttackResult]) -> Iterator[Reason]:
    for tries in _by_attack(results):
        ran = [each for each in tries if each.outcome.status != "failed"]
        if ran and all(each.outcome.cut_short for each in ran):
            yield Reason(Cause.CUT_SHORT, ran[0])
    if not any(each.method.decisive for each in results):
        yield Reason(Cause.TEXT_UNTESTED)
    by_attack = [
        list(_about_a_reconstruction(result))
        for result in results
        if result.kind == "text" or result.method.decisive
    ]
    # One attack that is known to work here, and works without the defenses, is a fair test.
    if all(by_attack):
        yield from (reason for reasons in by_attack for reason in reasons)


def _about_a_reconstruction(result: AttackResult) -> Iterator[Reason]:
    update, reach = result.update, result.outcome.reach
    if result.outcome.status != "ok":
        yield Reason(Cause.NO_RESULT, result)
        return
    if reach is None:
        yield Reason(Cause.NO_REACH, result)
    if result.is_beyond_reach:
        yield Reason(Cause.TOO_MANY_TOKENS, result)
    if reach and update.local_steps > reach.steps:
        yield Reason(Cause.TOO_MANY_STEPS, result)
    uses = result.size and (result.size.record_uses or result.size.true_records)
    if update.nominal_records is not None and update.nominal_records < (uses or 0):
        yield Reason(Cause.WRONG_SETTINGS, result)
    yield from _about_the_attack(result)
    if result.leak != "text":
        yield from _about_the_control(result, bool(result.control and result.control.leak == "text"))


def _about_the_attack(result: AttackResult) -> Iterator[Reason]:
    if result.outcome.cut_short:
        yield Reason(Cause.CUT_SHORT, result)
    for weakness in result.outcome.weaknesses:
        yield Reason(Cause.WEAKNESS, result, weakness)
    if not result.outcome.adaptive:
        yield Reason(Cause.NOT_ADAPTIVE, result)


def _about_the_control(result: AttackResult, succeeded: bool) -> Iterator[Reason]:
    if not result.update.defenses:
        yield Reason(Cause.UNDEFENDED)
    elif result.control is None:
        yield Reason(Cause.NO_CONTROL, result)
    elif not succeeded:
        yield Reason(Cause.CONTROL_FAILED, result)
