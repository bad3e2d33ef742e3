"""The decision on a client's whole training, for each observer. docs/verdicts.md gives the rules."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from fedsim.decision.facts import ClientFacts
from fedsim.decision.findings import Exposure, exposures
from fedsim.decision.leaks import is_significant, margin, p_value_of
from fedsim.decision.policy import POLICY, Policy
from fedsim.decision.reasons import Cause, Reason, against_any_test, judge_tests, signs
from fedsim.decision.risk import (
    Clients,
    Refutation,
    is_more_than_a_signal,
    main_test,
    measured_risk,
    refutation_by,
)
from fedsim.store.attack_result import CLIENT, OBSERVERS, RELEASED, SERVER, AttackResult, known_to
from fedsim.store.results import INCONCLUSIVE, LEAKS, NO_LEAK_FOUND, WITHIN_LIMIT, Answer, Harm, Risk

# An observer and a client.
Subject = tuple[str, str]
UNKNOWN = ClientFacts()


class Shortfall(Enum):
    """Why a guarantee does not give `within limit`."""

    FOR_RECORDS = auto()
    ABOVE_LIMIT = auto()
    CONTRADICTED = auto()


@dataclass(frozen=True)
class Decision:
    observer: str
    facts: ClientFacts
    answer: Answer
    # The attack that shows the gravest leak. Under `within limit` it shows a faint signal.
    leak: AttackResult | None
    # Why there may be a leak, or a larger one, than the scores show.
    reasons: list[Reason]
    # The test whose failure counts.
    settled_by: AttackResult | None
    # The smallest of its tests', each corrected.
    p_value: float | None
    exposures: dict[Harm, Exposure | None]
    risk: Risk | None
    # All that it was decided on: its own attacks, and those of the observers who see less.
    results: Sequence[AttackResult]
    shortfall: Shortfall | None = None
    refutation: Refutation | None = None


def decide(
    results: Sequence[AttackResult], policy: Policy = POLICY, facts: ClientFacts = UNKNOWN
) -> Decision:
    """The verdict on one client against the server, from the arguments alone.

    Args:
        results: Every attack on the client by any observer, from `mark_leaks`.
        policy: The thresholds.
        facts: The client's rounds and guarantees.
    """
    return _for_each_observer(results, facts, defaultdict(lambda: facts), policy)[SERVER]


def decide_all(
    results: Sequence[AttackResult], clients: Mapping[str, ClientFacts] | None = None, policy: Policy = POLICY
) -> dict[Subject, Decision]:
    """The clients of a mean share its results. Each of `clients` gets its decisions, attacked or not."""
    facts = defaultdict(ClientFacts, clients or {})
    by_client: dict[str, list[AttackResult]] = {name: [] for name in facts}
    for result in results:
        for name in result.update.contributors:
            by_client.setdefault(name, []).append(result)
    return {
        (observer, name): decision
        for name, client_results in by_client.items()
        for observer, decision in _for_each_observer(client_results, facts[name], facts, policy).items()
    }


def _for_each_observer(
    results: Sequence[AttackResult], facts: ClientFacts, clients: Clients, policy: Policy
) -> dict[str, Decision]:
    # Poisson sampling may draw an empty batch, which tests nothing.
    ran = [
        each for each in results if each.outcome.status != "skipped" and (not each.size or each.size.tokens)
    ]
    audits = {observer: _audit(observer, ran, facts, clients, policy) for observer in OBSERVERS}
    if _is_settled_by_the_others(audits, policy):
        audits[CLIENT] = replace(audits[CLIENT], answer=NO_LEAK_FOUND, reasons=[])
    return _with_guarantees(audits, facts, policy)


def _audit(
    observer: str, results: Sequence[AttackResult], facts: ClientFacts, clients: Clients, policy: Policy
) -> Decision:
    """What the attacks show, whatever is proved."""
    known = known_to(observer, results)
    own = [each for each in known if each.update.observer == observer]
    settled_by, reasons = judge_tests(own, results, facts, policy)
    if not own:
        reasons = [Reason(Cause.NOTHING_ATTACKED if observer == SERVER else Cause.OBSERVER_UNTESTED)]
    reasons += signs([each for each in known if each.update.observer != observer], policy)
    if own and not facts.is_finished:
        reasons.insert(0, Reason(Cause.UNFINISHED))
    leaks = (each for each in known if each.leak)
    leak = max(leaks, key=lambda each: _gravity(each, observer, policy), default=None)
    tested = [each for each in known if each.evidence and each.evidence.p_value is not None]
    test = main_test(known, observer)
    refutations = filter(None, (refutation_by(each, observer, clients, policy) for each in known))
    return Decision(
        observer=observer,
        facts=facts,
        answer=LEAKS if leak else INCONCLUSIVE if reasons else NO_LEAK_FOUND,
        leak=leak,
        reasons=reasons,
        settled_by=settled_by,
        p_value=min(map(p_value_of, tested), default=None),
        exposures=exposures(known, test, policy),
        risk=measured_risk(test, clients, observer in facts.guarantees, policy) if test else None,
        results=known,
        refutation=max(refutations, key=lambda each: each.floor, default=None),
    )


def _is_settled_by_the_others(audits: Mapping[str, Decision], policy: Policy) -> bool:
    """A fellow sees less than the server, unless that saw only a mean. A fellow takes its own share out."""
    own = [each for each in audits[CLIENT].results if each.update.observer == CLIENT]
    return (
        audits[SERVER].answer == audits[RELEASED].answer == NO_LEAK_FOUND
        and all(len(each.update.contributors) == 1 for each in audits[SERVER].results)
        and not against_any_test(own, policy)
    )


def _with_guarantees(
    audits: Mapping[str, Decision], facts: ClientFacts, policy: Policy
) -> dict[str, Decision]:
    """The observers' guarantees rest on the same noise, so what contradicts one contradicts all."""
    is_refuted = bool(facts.refutation) or any(each.refutation for each in audits.values())
    shortfalls = {observer: _shortfall(observer, facts) for observer in facts.guarantees}
    proved = [observer for observer, shortfall in shortfalls.items() if shortfall is None]
    is_contradicted = is_refuted or any(_contradicts(audits[observer], policy) for observer in proved)
    decisions = {}
    for observer, audit in audits.items():
        if observer in proved and not is_contradicted:
            decisions[observer] = replace(audit, answer=WITHIN_LIMIT, reasons=[])
            continue
        decision = replace(
            audit, shortfall=Shortfall.CONTRADICTED if observer in proved else shortfalls.get(observer)
        )
        if is_refuted:
            answer = LEAKS if audit.leak else INCONCLUSIVE
            decision = replace(decision, answer=answer, reasons=[Reason(Cause.REFUTED), *audit.reasons])
        decisions[observer] = decision
    return decisions


def _shortfall(observer: str, facts: ClientFacts) -> Shortfall | None:
    if (ceiling := facts.ceiling(observer)) is None:
        return Shortfall.FOR_RECORDS
    return Shortfall.ABOVE_LIMIT if ceiling > facts.risk_limit else None


def _contradicts(audit: Decision, policy: Policy) -> bool:
    """Short of a refutation: more was found than the user accepts, or a defense is not what it claims."""
    test, risk = main_test(audit.results, audit.observer), audit.risk
    return (
        bool(test and risk and is_significant(test, policy) and risk.interval[0] > audit.facts.risk_limit)
        or any(is_more_than_a_signal(each, policy) for each in audit.results)
        or any(each.cause in (Cause.FALSE_CLAIM, Cause.PROOF_CONTRADICTED) for each in audit.reasons)
    )


def _gravity(result: AttackResult, observer: str, policy: Policy) -> tuple[float, ...]:
    """An honest server's finding comes first, since it holds against more people."""
    kind = ("membership", "tokens", "extraction", "text").index(result.leak or "")
    margins = margin(result, "rougeL", policy), margin(result, "auc", policy)
    is_own = result.update.observer == observer
    return not result.update.tampered, kind, result.kind == result.leak, is_own, *margins
