"""Why the attacks' failure would not show that a client's training hides its text."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from fedsim.decision.facts import ClientFacts
from fedsim.decision.leaks import confirmed_p_value, corrected, linking_p_value, p_value_of, text_score
from fedsim.decision.policy import Policy
from fedsim.store.attack_result import SERVER, AttackResult, Control
from fedsim.store.evidence import auc_error


class Cause(Enum):
    NOTHING_ATTACKED = auto()
    OBSERVER_UNTESTED = auto()
    REFUTED = auto()
    NO_TRUTH = auto()
    CRASHED = auto()
    PROOF_CONTRADICTED = auto()
    RIGHT_AMONG_FEW = auto()
    ABOVE_CHANCE = auto()
    MANY_RECORDS_STAND_OUT = auto()
    FALSE_CLAIM = auto()
    UNFINISHED = auto()
    ROUNDS_UNKNOWN = auto()
    ROUNDS_UNCOVERED = auto()
    MEMBERSHIP_UNTESTED = auto()
    MEMBERSHIP_LEAKS = auto()
    MEMBERSHIP_UNSCORED = auto()
    UNLIKE_CANDIDATES = auto()
    TOO_FEW_CANDIDATES = auto()
    NO_PEERS = auto()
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


def judge_tests(
    results: Sequence[AttackResult], everyones: Sequence[AttackResult], facts: ClientFacts, policy: Policy
) -> tuple[AttackResult | None, list[Reason]]:
    """The test whose failure counts, if any does, and the reasons against `no leak found`.

    Args:
        results: One observer's attacks on a client.
        everyones: Those of all observers, since the server's can show that an attack works.
        facts: The client's.
        policy: The thresholds.
    """
    if any(each.outcome.status == "ok" and each.size is None for each in results):
        return None, [Reason(Cause.NO_TRUTH)]
    general, leaks = against_any_test(results, policy), {each.leak for each in results} - {None}
    tests = [each for each in results if each.method.tests_membership]
    whole = [each for each in tests if facts.is_covered_by(each)]
    about_tests = [list(_about_membership(each, everyones, policy)) for each in whole]
    fair = [test for test, reasons in zip(whole, about_tests, strict=True) if not reasons]
    fair.sort(
        key=lambda test: (not _is_powerful(test, policy), test.membership and test.membership.auc_at_most)
    )
    # Whoever can rebuild a record can confirm it, so a strong test of membership answers for text too.
    if not leaks and fair and _is_powerful(fair[0], policy):
        return fair[0], general
    is_server = all(each.update.observer == SERVER for each in results)
    about_text = _about_text(results, every_round=bool(leaks)) if is_server else []
    if "text" in leaks or (not tests and (about_text or leaks)):
        return None, general + about_text
    if not tests:
        return None, [*general, Reason(Cause.MEMBERSHIP_UNTESTED)]
    if not whole:
        cause = Cause.ROUNDS_UNKNOWN if facts.rounds is None else Cause.ROUNDS_UNCOVERED
        return None, [*general, Reason(cause), *about_text]
    if not fair:
        return None, general + about_tests[0] + about_text
    # With few candidates, a failure must have a cause: without noise, all of the signal is still there.
    drowned = [test for test in fair if test.outcome.noise_share >= policy.noise_dominates]
    if is_server and drowned and not about_text:
        return drowned[0], general
    weak = [Reason(Cause.TOO_FEW_CANDIDATES, test) for test in fair[:1] if not _is_powerful(test, policy)]
    return None, general + weak + about_text


def _is_powerful(result: AttackResult, policy: Policy) -> bool:
    test = result.membership
    return bool(
        test
        and test.auc_at_most <= policy.tolerated_auc
        and auc_error(test.members, test.non_members, 0.5) <= policy.largest_auc_error
    )


def _grouped(
    results: Sequence[AttackResult], key: Callable[[AttackResult], Hashable]
) -> list[list[AttackResult]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return list(groups.values())


def against_any_test(results: Sequence[AttackResult], policy: Policy) -> list[Reason]:
    """What no other attack's failure makes up for."""
    reasons = [
        Reason(Cause.CRASHED, tries[0])
        for tries in _grouped(results, lambda each: (each.attack, each.round, each.update.summed))
        if all(each.outcome.status == "failed" for each in tries)
    ]
    for result in results:
        is_borne_out = result.leak or (result.rewritten and result.rewritten.proven)
        # What the other observers see holds other clients' records too, and may prove those.
        if result.is_certified and result.evidence and not is_borne_out and result.update.observer == SERVER:
            reasons.append(Reason(Cause.PROOF_CONTRADICTED, result))
    reasons += signs(results, policy)
    for result in results:
        if result.control and result.control.false_claim:
            reasons.append(Reason(Cause.FALSE_CLAIM, result, result.control.false_claim))
    return reasons


def signs(results: Sequence[AttackResult], policy: Policy) -> list[Reason]:
    """Results that are no leak yet, and no reassurance either."""
    reasons = []
    for result in (each for each in results if each.evidence and not each.leak):
        test = result.membership
        if text_score(result, policy) or _ranks_members_first(result, policy):
            reasons.append(Reason(Cause.RIGHT_AMONG_FEW, result))
        elif test and corrected(result, test.p_most_records) <= policy.weak_test_sign_p:
            reasons.append(Reason(Cause.MANY_RECORDS_STAND_OUT, result))
        elif shows_a_sign(result, policy):
            reasons.append(Reason(Cause.ABOVE_CHANCE, result))
    return reasons


def shows_a_sign(result: AttackResult, policy: Policy) -> bool:
    p_values = [p_value_of(result), linking_p_value(result, policy)]
    if test := result.membership:
        if test.auc_interval[1] < policy.inverted_auc:
            return True
        p_values.append(corrected(result, confirmed_p_value(test, policy)))
    return min(p_values) <= policy.sign_p


def _shows_a_faint_sign(result: AttackResult, policy: Policy) -> bool:
    """Too faint to overrule another test, and too strong for this one to settle anything."""
    if not result.membership or (p_value := result.membership.p_average) is None:
        return False
    if result.update.observer == SERVER and result.outcome.noise_share < policy.noise_dominates:
        return p_value <= policy.noiseless_sign_p
    return p_value <= policy.weak_test_sign_p and not _is_powerful(result, policy)


def _ranks_members_first(result: AttackResult, policy: Policy) -> bool:
    if not (test := result.membership):
        return False
    if corrected(result, test.p_average) <= policy.noiseless_sign_p:
        return test.best_auc == 1
    # Among few people that happens often, so it counts only in the server's first test.
    return test.auc == 1 and result.tests == 1


def _about_membership(
    result: AttackResult, everyones: Sequence[AttackResult], policy: Policy
) -> Iterator[Reason]:
    if result.leak:
        yield Reason(Cause.MEMBERSHIP_LEAKS, result)
    elif not result.membership:
        yield Reason(Cause.MEMBERSHIP_UNSCORED, result)
    else:
        if _shows_a_faint_sign(result, policy):
            yield Reason(Cause.ABOVE_CHANCE, result)
        if result.membership.p_value is None:
            yield Reason(Cause.NO_PEERS, result)
        if result.membership.unlike:
            yield Reason(Cause.UNLIKE_CANDIDATES, result)
        yield from _about_the_attack(result)
        if result.update.observer == SERVER:
            yield from _about_the_control(result, _tells_members(result.control, policy))
        elif not _works_elsewhere(result, everyones, policy):
            yield Reason(Cause.CONTROL_FAILED if result.control else Cause.NO_CONTROL, result)


def _tells_members(control: Control | None, policy: Policy) -> bool:
    if not control:
        return False
    is_significant = control.p_value is not None and control.p_value <= policy.sign_p
    return bool(control.leak) or is_significant or (control.auc or 0) >= policy.working_auc


def _works_elsewhere(result: AttackResult, everyones: Sequence[AttackResult], policy: Policy) -> bool:
    """Whether the same attack succeeded on this client in a control, or at the server."""
    at_server = [
        each
        for each in everyones
        if each.update.observer == SERVER and each.attack == result.attack and not each.update.tampered
    ]
    return any(each.leak for each in at_server) or any(
        _tells_members(each.control, policy) for each in (result, *at_server)
    )


def _about_text(results: Sequence[AttackResult], every_round: bool) -> list[Reason]:
    """One captured round on which the attacks on text had a fair chance will do, unless `every_round`."""
    attacks = [each for each in results if each.method.reads_text]
    by_round = [list(_about_a_round(each)) for each in _grouped(attacks, lambda each: each.round) or [[]]]
    return [reason for reasons in by_round for reason in reasons] if every_round or all(by_round) else []


def _about_a_round(results: Sequence[AttackResult]) -> Iterator[Reason]:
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
    else:
        decisive = [each for each in results if each.method.decisive and each.outcome.status != "failed"]
        if decisive and all(each.outcome.cut_short for each in decisive):
            yield Reason(Cause.CUT_SHORT, decisive[0])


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
