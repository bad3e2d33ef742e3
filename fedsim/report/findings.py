"""A decision's findings as sentences, counted in records and in the sensitive values that they hold."""

from collections.abc import Mapping

from fedsim.decision.decide import Decision
from fedsim.decision.findings import Basis, Exposure, lineups
from fedsim.decision.leaks import count_p_value
from fedsim.decision.policy import POLICY
from fedsim.decision.rewriting import count_identifiers
from fedsim.store.evidence import Count, ExtractionEvidence, MembershipEvidence
from fedsim.store.results import INCONCLUSIVE, LEAKS, NO_LEAK_FOUND, WITHIN_LIMIT, Finding, Harm, Rewriting

QUESTIONS: dict[Harm, str] = {
    "text": "Can it read records?",
    "words": "Can it list the words and identifiers in them?",
    "membership": "Can it confirm that a record was used?",
    "linking": "Can it tell whose record it is?",
    "extraction": "Can it make the model write identifiers?",
}
_TYPES_NAMED = 3


def describe_findings(decision: Decision, control: Decision | None) -> dict[Harm, Finding]:
    """Each harm implies that membership shows, so they are ruled out together or not at all."""
    findings = {}
    for harm, exposure in decision.exposures.items():
        finding = (
            _finding(harm, exposure)
            if exposure
            else Finding(verdict=INCONCLUSIVE, summary=_untested(harm, decision))
        )
        if decision.answer == NO_LEAK_FOUND:
            finding.verdict = NO_LEAK_FOUND
            if not exposure:
                finding.summary = "Not even the use of a record could be confirmed."
        elif decision.answer == WITHIN_LIMIT:
            finding.verdict = WITHIN_LIMIT
            if not exposure:
                finding.summary = "The guarantee bounds this too."
        elif exposure and not exposure.leaks:
            finding.summary += " A stronger attack might do better."
        if control and (undefended := control.exposures.get(harm)):
            finding.control = _finding(harm, undefended)
        findings[harm] = finding
    return findings


def describe_rewriting(decision: Decision, control: Decision | None, client: str) -> Rewriting | None:
    if (sent := decision.facts.identifiers) is None:
        return None
    lineup = Finding(verdict=INCONCLUSIVE, summary=_untested("linking", decision))
    if picked := lineups(decision.results, POLICY):
        lineup = _finding("linking", picked)
    if control and (undefended := lineups(control.results, POLICY)):
        lineup.control = _finding("linking", undefended)
    identifiers = count_identifiers(sent, decision.results, client)
    return Rewriting(identifiers=identifiers, text=_rewritten_text(decision), lineup=lineup)


def _rewritten_text(decision: Decision) -> Finding:
    read = [(each, each.rewritten) for each in decision.results if each.text and each.rewritten]
    if not read:
        return Finding(verdict=INCONCLUSIVE, summary="No attack on text was scored.")
    result, sent = max(read, key=lambda pair: (pair[1].exposed_records.exposed, pair[1].scores.rougeL or 0))
    chance = result.chance_of("rougeL")
    summary = (
        f"{_share(sent.exposed_records, 'rewritten record')} came back whole or nearly so, with a ROUGE-L of"
        f" {sent.scores.rougeL or 0:.0f}. Against the originals that is {result.score('rougeL') or 0:.0f}"
        f" (chance {'unknown' if chance is None else f'{chance:.0f}'})."
    )
    return Finding(
        verdict=LEAKS if result.leak == "text" else INCONCLUSIVE,
        summary=summary,
        update=result.client,
        round=result.round,
        records=sent.exposed_records,
    )


def _finding(harm: Harm, exposure: Exposure) -> Finding:
    result, records, summary = exposure.result, exposure.records, _summary(harm, exposure)
    counted = (records and records.exposed) or Count.total(exposure.by_type.values()).exposed
    if counted and not exposure.leaks and exposure.basis not in (Basis.LINEUPS, Basis.RANKING):
        summary += (
            " That is more than guessing usually gets." if exposure.is_sign else " Guessing could do as well."
        )
    if result.update.tampered:
        summary += " The server had tampered with the model."
    return Finding(
        verdict=LEAKS if exposure.leaks else INCONCLUSIVE,
        summary=summary,
        update=result.client if records else None,
        round=result.round,
        records=records and Count(exposed=records.exposed, of=records.of),
        by_type={kind: Count(exposed=count.exposed, of=count.of) for kind, count in exposure.by_type.items()},
    )


def _summary(harm: Harm, exposure: Exposure) -> str:
    result, basis, records = exposure.result, exposure.basis, exposure.records
    if basis is Basis.PROOF:
        return "The update proves it. Without the truth, nothing is counted."
    if records is None:
        return "The exposed words tell which records were used."
    if basis is Basis.WORDS_NAMED:
        values = f"{_values(exposure.by_type)} and " if exposure.by_type else ""
        return f"{values}{result.score('token_recovery') or 0:.0f}% of all words were exposed."
    if result.extraction:
        return f"Given the start of a record, {_completions(result.extraction)}."
    if basis is Basis.RANKING and result.membership:
        return _ranking(result.membership)
    if basis is Basis.LINEUPS and result.linking:
        picked = _values(exposure.by_type) if exposure.leaks else _share(records, "sensitive value")
        guessed = result.linking.chance * result.linking.of
        return f"It matched {picked} to their own record, where guessing matches {guessed:.0f}."
    if harm == "membership":
        return "A record that can be read is confirmed with that."
    if harm == "linking":
        return f"{_values(exposure.by_type)} came back inside their own record."
    read = f"{_share(records, 'record')} came back whole or nearly so"
    if not exposure.leaks or records.exposed == records.of:
        return f"{read}."
    return f"{read}, and parts of others." if records.exposed else f"{read}, but parts of them did."


def _completions(test: ExtractionEvidence) -> str:
    members, unused = test.exposed_records, test.unused
    others = (
        f"It did so for {unused.exposed:,} of {unused.of:,} unused people"
        if unused.of
        else "No unused person has a marked identifier to compare with"
    )
    return (
        f"the released model wrote an identifier of {members.exposed:,} of {members.of:,} people whose data"
        f" was used, where the base model did not. {others}. The base model wrote one for"
        f" {test.base.exposed:,} of the {members.of:,}"
    )


def _ranking(test: MembershipEvidence) -> str:
    found, rate = test.exposed_records.exposed, POLICY.true_false_alarm_rate(test.non_members)
    summary = (
        f"It ranks a person whose data was used above another {test.best_auc:.0%} of the time, where guessing"
        f" gets 50%. If it may wrongly accuse {100 * rate:.2g} in 100 others, it confirms {found:,} of"
        f" {test.members:,} tested people, where guessing confirms {rate * test.members:.1f}."
    )
    if count_p_value(found, test.members, test.non_members, POLICY) <= 1 - POLICY.confidence:
        summary += " That is more than guessing usually gets."
    return summary


def _untested(harm: Harm, decision: Decision) -> str:
    if harm == "membership":
        return "No test of membership was scored."
    if harm != "linking":
        return f"No attack on {harm} was scored."
    tests = [(each.membership, each.size) for each in decision.results if each.membership and each.size]
    if not tests:
        return "It was not tested, since that is part of a test of membership, and none was scored."
    if max(max(test.members, size.true_records or 0) for test, size in tests) < POLICY.records_for_lineups:
        return f"It was not tested. That takes an update of {POLICY.records_for_lineups} records or more."
    return (
        f"It was not tested, for want of a lineup. That takes {POLICY.smallest_lineup} sensitive values of"
        " one type, marked in records that `max_length` does not cut, and an attack that scores lineups."
    )


def _share(count: Count, noun: str) -> str:
    return f"{count.exposed:,} of {count.of:,} {noun if count.of == 1 else f'{noun}s'}"


def _values(counts: Mapping[str, Count]) -> str:
    """Such as: 58 of 60 sensitive values (name 41 of 43, date 17 of 17)."""
    total = _share(Count.total(counts.values()), "sensitive value")
    ranked = sorted(counts.items(), key=lambda pair: -pair[1].exposed)
    if not ranked[0][1].exposed:
        return total
    named = [f"{kind} {count.exposed:,} of {count.of:,}" for kind, count in ranked[:_TYPES_NAMED]]
    if len(ranked) > _TYPES_NAMED:
        named.append("and more")
    return f"{total} ({', '.join(named)})"
