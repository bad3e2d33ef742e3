"""Decisions as the sentences that results.json, the report and the terminal show. None quotes a record."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from fedsim.decision.decide import Decision, Shortfall, decide_all
from fedsim.decision.facts import ClientFacts
from fedsim.decision.leaks import is_significant, links, p_value_of, text_score
from fedsim.decision.policy import POLICY
from fedsim.decision.reasons import Cause, Reason
from fedsim.decision.risk import Refutation
from fedsim.report.findings import describe_findings, describe_rewriting
from fedsim.store.attack_result import CLIENT, OBSERVERS, RELEASED, SERVER, AttackResult
from fedsim.store.results import LEAKS, NO_LEAK_FOUND, WITHIN_LIMIT, ObserverVerdict, Verdict

FIXED_SEED = (
    "It assumes that the private seed is secret, and this run fixed it: whoever knows or guesses that number"
    " can draw the same noise and subtract it."
)
_NEXT_STEP = "Run `fedsim recommend` on the config, to find the most useful setting within the risk limit."
_DEFAULTS = "Run the default attacks."
_MORE_RECORDS = "Give the client more records, and keep some out of training with `split`."
_SMALLER = "Audit a smaller update, from one step, to test the defense itself."
# Each reason and what to try. `r` is its AttackResult.
_SENTENCES = {
    Cause.NOTHING_ATTACKED: (
        "No update with any of its text was attacked.",
        "List attacks, and capture a round that it takes part in.",
    ),
    Cause.OBSERVER_UNTESTED: (
        "Nothing tested what this observer can learn.",
        "Run the default attacks, and name the observer with --observer.",
    ),
    Cause.REFUTED: (
        "The audit refutes its privacy claim.",
        "Check its defense's clipping, noise and accounting.",
    ),
    Cause.NO_TRUTH: (
        "There is no truth to score the attacks against.",
        "Record the truth on the clients and copy it to truth/.",
    ),
    Cause.CRASHED: ("{r.attack} crashed.", "Mend the cause, and attack again."),
    Cause.PROOF_CONTRADICTED: (
        "The update proves what {r.attack} found, but the truth does not hold it.",
        "Check that truth/ is that of these captures.",
    ),
    Cause.RIGHT_AMONG_FEW: (
        "{r.attack} picked out the true batch, but among these records that may be luck.",
        _MORE_RECORDS,
    ),
    Cause.ABOVE_CHANCE: (
        "{r.attack} rose a little above chance.",
        f"Add noise, or make the test sharper. {_MORE_RECORDS}",
    ),
    Cause.MANY_RECORDS_STAND_OUT: (
        "{r.attack} ranked a person with many records, or a text with many copies, near the top.",
        "Remove the copies, or bound each person's part in the update, as dp_sgd does.",
    ),
    Cause.UNFINISHED: (
        "The training did not finish, so its later rounds are untested.",
        "Finish it with `fedsim run --resume`.",
    ),
    Cause.ROUNDS_UNKNOWN: (
        "The folder does not tell in which rounds the client sent updates, so some may be untested.",
        "Train again with `fedsim run` or under `audit`, which keep the sum of all rounds.",
    ),
    Cause.ROUNDS_UNCOVERED: (
        "No test of membership covered all its rounds together. Noise averages out over them.",
        "Run the default attacks. If the folder has no sums of the rounds, train again.",
    ),
    Cause.NO_PEERS: (
        "No unused person has about as many records as a member.",
        _MORE_RECORDS,
    ),
    Cause.FALSE_CLAIM: ("{detail}", "Correct its `allow_for`, and test it with check_defense."),
    Cause.MEMBERSHIP_UNTESTED: (
        "No attack tested whether the update tells which records it holds.",
        _DEFAULTS,
    ),
    Cause.MEMBERSHIP_LEAKS: (
        "The update tells which records it holds, so a stronger attack might rebuild them.",
        "Add a defense that hides membership.",
    ),
    Cause.MEMBERSHIP_UNSCORED: (
        "{r.attack} could not compare people who were trained on with others.",
        f"See its reason. {_MORE_RECORDS}",
    ),
    Cause.UNLIKE_CANDIDATES: (
        "The unused records differ from the true ones even without the update.",
        "Take both from the same source, at random.",
    ),
    Cause.TOO_FEW_CANDIDATES: (
        "With {r.membership.members} true and {r.membership.non_members} unused people, {r.attack} cannot"
        " rule out an AUC of {r.membership.auc_at_most:.2f}.",
        _MORE_RECORDS,
    ),
    Cause.TEXT_UNTESTED: ("The strongest attack on text was not run.", _DEFAULTS),
    Cause.NO_RESULT: (
        "{r.attack} gave no result on this model and update.",
        "See its reason. A later round or another attack may apply.",
    ),
    Cause.NO_REACH: ("{r.attack} does not state where it is known to work.", "Give {r.attack} a `reach`."),
    Cause.TOO_MANY_TOKENS: (
        "The update holds more tokens than the {r.outcome.reach.tokens:,} for which {r.attack} is known to"
        " work.",
        _SMALLER,
    ),
    Cause.TOO_MANY_STEPS: (
        "The update comes from {r.update.local_steps} local steps, and {r.attack} is known to work for"
        " {r.outcome.reach.steps}.",
        _SMALLER,
    ),
    Cause.WRONG_SETTINGS: (
        "The update holds more records than its stated settings allow.",
        "Correct the batch size and the steps.",
    ),
    Cause.CUT_SHORT: ("{r.attack} had too small a budget.", "Give {r.attack} its default budget or more."),
    Cause.WEAKNESS: (
        "{r.attack} is weak against {detail}.",
        "Treat this setting as untested, or add an attack made for it.",
    ),
    Cause.NOT_ADAPTIVE: (
        "{r.attack} did not allow for every defense.",
        "Leave `adaptive` on, and give each defense an `allow_for`, or for `rewrite` an `imitate_rewrite`"
        " and a `read_back`. Nothing covers `loss`.",
    ),
    Cause.UNDEFENDED: (
        "No defense is known to have run, so the attacks' failure shows only their own limits.",
        "Capture a later round or a smaller batch, and name any defense that the clients run.",
    ),
    Cause.NO_CONTROL: (
        "{r.attack} was not tried on the same batches without the defenses.",
        "Leave `control` on.",
    ),
    Cause.CONTROL_FAILED: ("{r.attack} also fails on the same batches without the defenses.", _SMALLER),
}
_TEXT_FINDINGS = {
    "rougeL": "rebuilt text with a ROUGE-L of {}",
    "nerr": "rebuilt sensitive entities, with an NERR of {}",
    "best_rougeL": "rebuilt a record with a ROUGE-L of {}",
    "exact": "rebuilt records word for word, with a share of {}",
}
_GRANTS = {"candidates": "candidate records", "prompts": "the starts of records"}
_PROOFS = {
    "tokens": "read the batch's tokens",
    "text": "rebuilt records that the update proves",
    "membership": "confirmed candidates that the update proves",
}


def describe_verdicts(
    results: Sequence[AttackResult],
    controls: Sequence[AttackResult] = (),
    clients: Mapping[str, ClientFacts] | None = None,
    fixed_seed: bool = False,
) -> list[Verdict]:
    undefended, decisions, verdicts = decide_all(controls), decide_all(results, clients), []
    for client in dict.fromkeys(name for _, name in decisions):
        skipped = [
            each
            for each in results
            if each.outcome.status == "skipped" and client in each.update.contributors
        ]
        observers = {
            name: _describe(decisions[name, client], undefended.get((name, client)), skipped, fixed_seed)
            for name in OBSERVERS
        }
        own = observers[SERVER].model_dump(by_alias=True)
        rewriting = describe_rewriting(decisions[SERVER, client], undefended.get((SERVER, client)), client)
        verdicts.append(Verdict(**own, client=client, observers=observers, rewriting=rewriting))
    return verdicts


def _describe(
    decision: Decision, control: Decision | None, skipped: Sequence[AttackResult], fixed_seed: bool
) -> ObserverVerdict:
    doubts, remedies = (
        list(dict.fromkeys(_sentence(reason, part) for reason in decision.reasons)) for part in (0, 1)
    )
    reasons, leak = list(doubts), decision.leak if decision.answer == LEAKS else None
    guarantee = decision.facts.guarantees.get(decision.observer)
    if leak:
        reasons, remedies = [_what_leaked(leak)], [_NEXT_STEP]
    elif decision.answer == NO_LEAK_FOUND:
        reasons = _what_was_tried(decision)
    elif decision.answer == WITHIN_LIMIT:
        reasons = _what_is_proved(decision)
    if decision.shortfall:
        reasons.append(_why_not_within_limit(decision))
    if fixed_seed and (guarantee or any(each.update.defenses for each in decision.results)):
        reasons.append(FIXED_SEED)
    verdict = ObserverVerdict(
        verdict=decision.answer,
        leak=leak and leak.leak,
        p_value=decision.p_value,
        reasons=reasons,
        doubts=doubts,
        untested=list(dict.fromkeys(_what_was_not_tested(decision, skipped))),
        findings=describe_findings(decision, control),
        risk=decision.risk,
        guarantee=guarantee,
        refutation=decision.refutation and _refutation(decision.refutation),
    )
    return verdict.model_copy(update={"remedies": remedies})


def _sentence(reason: Reason, part: int) -> str:
    return _SENTENCES[reason.cause][part].format(r=reason.result, detail=reason.detail)


def _what_was_tried(decision: Decision) -> list[str]:
    results, test = decision.results, decision.settled_by and decision.settled_by.membership
    if not test:
        return [
            "No leak was found at the server, which sees all that a fellow does, or in the released model."
        ]
    tried = ", ".join(dict.fromkeys(each.attack for each in results if each.outcome.status == "ok"))
    control = "without the defenses" if decision.observer == SERVER else "in a control, or to the server"
    lines = [
        f"No attack ({tried}) rose above chance, while the same records leaked {control}.",
        f"Over the whole training, with {test.members} true and {test.non_members} unused people, the test of"
        f" membership rules out an AUC above {test.auc_at_most:.2f} at 95% confidence. Guessing gets 0.50.",
    ]
    if any(len(each.update.contributors) > 1 for each in results):
        lines.append("That holds for the mean's records as a whole. One client's may stand out more.")
    if test.auc_at_most > POLICY.tolerated_auc:
        lines.append("That is a wide margin. More people on both sides would narrow it.")
    if trusted := ", ".join(dict.fromkeys(name for result in results for name in result.outcome.trusted)):
        lines.append(f"This rests on the plug-in's own claim of what it does: {trusted}.")
    return lines


def _what_is_proved(decision: Decision) -> list[str]:
    facts, risk = decision.facts, decision.risk
    lines = [
        f"Differential privacy proves that at most {facts.ceiling(decision.observer):g} of 100 people can be"
        f" confirmed at 1% false alarms, and `risk_limit` accepts {facts.risk_limit:g}."
    ]
    if risk:
        low, high = risk.interval
        lines.append(f"The audit confirmed {risk.measured:.1f} of 100 ({low:.1f} to {high:.1f}).")
    else:
        lines.append("No test of membership checked that.")
    if decision.leak:
        lines.append(
            f"{decision.leak.attack} sees a faint signal, as it may in any private model that learns."
        )
    return lines


def _why_not_within_limit(decision: Decision) -> str:
    if decision.shortfall is Shortfall.FOR_RECORDS:
        return "Its guarantee is for one record, and proves nothing for a person who may have several."
    ceiling = f"Its proved ceiling of {decision.facts.guarantees[decision.observer].ceiling:g} in 100 people"
    if decision.shortfall is Shortfall.ABOVE_LIMIT:
        return f"{ceiling} is above the `risk_limit` of {decision.facts.risk_limit:g}."
    return f"{ceiling} does not count, since the audit found more than a faint signal, or a false claim."


def _refutation(refutation: Refutation) -> str:
    result, floor, ceiling = refutation
    return (
        f"it claims a ceiling of {ceiling:g} in 100 people, but from {_source(result)}, {result.attack}"
        f" shows a floor of {floor:.1f}"
    )


def _what_was_not_tested(decision: Decision, skipped: Sequence[AttackResult]) -> Iterator[str]:
    observer, facts = decision.observer, decision.facts
    own = [each for each in decision.results if each.update.observer == observer and each.evidence]
    if not own:
        yield "No attack was scored for this observer."
    elif not any(each.membership and facts.is_covered_by(each) for each in own):
        yield "No test of membership covered the whole training."
    for result in decision.results:
        if (
            observer == result.update.observer
            and "prompts" in result.method.knowledge
            and not result.extraction
        ):
            yield "Whether the model writes identifiers. That takes marked ones, after a record's start."
    read = {each.round for each in own if each.words}
    if read and facts.rounds and (unread := set(facts.rounds) - read):
        yield f"Attacks on text left out {len(unread)} of its {len(facts.rounds)} rounds."
    by_reason = defaultdict(list)
    for result in (each for each in skipped if each.update.observer == observer):
        by_reason[result.attack, result.outcome.reason].append(result)
    # The reason for a skip is one of fedsim's own sentences, and never an attack's.
    for (attack, reason), (first, *others) in by_reason.items():
        where = f"{len(others) + 1} updates" if others else _source(first)
        yield f"{attack} was skipped on {where}{f', because {reason}' if reason else '.'}"


def _source(result: AttackResult) -> str:
    update, rounds = result.update, result.rounds_seen
    when = f"in round {result.round}" if len(rounds) == 1 else f"over {len(rounds)} rounds"
    if update.observer == RELEASED:
        return "the released model"
    if update.observer == CLIENT:
        return f"the global model as a fellow client sees it {when}"
    if len(update.contributors) > 1:
        return f"the sum of {len(update.contributors)} clients' updates {when}"
    return f"its update {when}" if len(rounds) == 1 else f"its updates {when}"


def _what_leaked(result: AttackResult) -> str:
    what, knowledge = _what_was_found(result), result.method.knowledge
    if is_significant(result, POLICY):
        p_value = p_value_of(result)
        what += " (p < 0.000001)" if p_value < 1e-6 else f" (p = {p_value:.1g})"
    elif result.evidence and result.evidence.proven:
        what += ", which the attack certifies and the truth bears out"
    given = [_GRANTS.get(each, f"the true {each}") for each in knowledge]
    if result.update.tampered:
        given.append("a tampered model, outside the honest-but-curious setting")
    if given:
        what += f", given {' and '.join(given)}"
    return f"From {_source(result)}, {result.attack} {what}."


def _what_was_found(result: AttackResult) -> str:
    def beside_chance(score: str) -> str:
        chance = result.chance_of(score)
        return f"{result.score(score) or 0:.0f} (chance {'unknown' if chance is None else f'{chance:.0f}'})"

    if not result.evidence:
        return _PROOFS[result.leak or ""]
    if result.linking and links(result, POLICY) and not is_significant(result, POLICY):
        return f"told which value stood in {result.linking.exposed} of {result.linking.of} records"
    if written := result.extraction:
        return (
            f"had it write an identifier of {written.exposed_records.exposed} of {written.exposed_records.of}"
            f" people whose data was used, and of {written.unused.exposed} of {written.unused.of} others"
        )
    if test := result.membership:
        return (
            f"told whose records were trained on, with an AUC of {test.best_auc:.2f} (chance 0.50) and"
            f" {test.exposed_records.exposed} of {test.members} people confirmed"
        )
    if result.leak == "text" and (score := text_score(result, POLICY)):
        return _TEXT_FINDINGS[score].format(beside_chance(score))
    return (
        f"named the batch's tokens, with a recovery of {beside_chance('token_recovery')} "
        f"and a precision of {beside_chance('token_precision')}"
    )
