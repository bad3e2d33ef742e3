"""Decisions as the sentences that results.json, the report and the terminal show. None quotes a record."""

from collections.abc import Sequence

from fedsim.decision.decide import Decision, decide_all
from fedsim.decision.leaks import is_significant, links, p_value_of, text_score
from fedsim.decision.policy import POLICY
from fedsim.decision.reasons import Cause, Reason
from fedsim.report.findings import describe_findings
from fedsim.store.attack_result import AttackResult
from fedsim.store.results import NO_LEAK_FOUND, Verdict

FIXED_SEED = (
    "It assumes that the private seed is secret, and this run fixed it: whoever knows or guesses that number"
    " can draw the same noise and subtract it."
)
_NEXT_STEP = "Run `fedsim recommend` on the config, to find the most accurate defense that stops it."
_DEFAULTS = "Run the default attacks."
_MORE_RECORDS = "Give the client more records, and keep some out of training with `split`."
_SMALLER = "Audit a smaller update, from one step, to test the defense itself."
# Each reason and what to try. `r` is its AttackResult.
_SENTENCES = {
    Cause.NOTHING_ATTACKED: (
        "No update with any of its text was attacked.",
        "List attacks, and capture a round that it takes part in.",
    ),
    Cause.NO_TRUTH: (
        "There is no truth to score the attacks against.",
        "Record the truth on the clients and copy it to truth/.",
    ),
    Cause.CRASHED: ("{r.attack} crashed.", "Mend the cause, and attack again."),
    Cause.PROOF_CONTRADICTED: (
        "The update proves what {r.attack} found, but the truth does not hold it.",
        "Check that truth/ is that of these captures, unless a defense rewrites records.",
    ),
    Cause.RIGHT_AMONG_FEW: (
        "{r.attack} picked out the true batch, but among these records that may be luck.",
        _MORE_RECORDS,
    ),
    Cause.ABOVE_CHANCE: (
        "{r.attack} rose a little above chance.",
        "Capture more rounds, or give the attack more.",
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
        "{r.attack} could not compare true and unused records.",
        f"See its reason. {_MORE_RECORDS}",
    ),
    Cause.UNLIKE_CANDIDATES: (
        "The unused records differ from the true ones even without the update.",
        "Take both from the same source, at random.",
    ),
    Cause.TOO_FEW_CANDIDATES: (
        "With {r.membership.members} true and {r.membership.non_members} unused records, {r.attack} cannot"
        " rule out an AUC of {r.membership.auc_at_most:.2f}.",
        f"Capture more rounds. {_MORE_RECORDS}",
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
        "Give each defense an `allow_for`, and leave `adaptive` on. None covers `rewrite` or `loss`.",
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
_PROOFS = {
    "tokens": "read the batch's tokens",
    "text": "rebuilt records that the update proves",
    "membership": "confirmed candidates that the update proves",
}


def describe_verdicts(
    results: Sequence[AttackResult],
    controls: Sequence[AttackResult] = (),
    clients: Sequence[str] = (),
    fixed_seed: bool = False,
) -> list[Verdict]:
    undefended, verdicts = decide_all(controls), []
    for (observer, client), decision in decide_all(results, clients).items():
        doubts, remedies = (
            list(dict.fromkeys(_sentence(reason, part) for reason in decision.reasons)) for part in (0, 1)
        )
        reasons = list(doubts)
        if decision.leak:
            reasons, remedies = [_what_leaked(decision.leak)], [_NEXT_STEP]
        elif decision.answer == NO_LEAK_FOUND:
            reasons = _what_was_tried(decision)
        if fixed_seed and any(each.update.defenses for each in decision.results):
            reasons.append(FIXED_SEED)
        verdict = Verdict(
            client=client,
            observer=observer,
            verdict=decision.answer,
            leak=decision.leak and decision.leak.leak,
            p_value=decision.p_value,
            reasons=reasons,
            doubts=doubts,
            findings=describe_findings(decision, undefended.get((observer, client))),
        )
        verdicts.append(verdict.model_copy(update={"remedies": remedies}))
    return verdicts


def _sentence(reason: Reason, part: int) -> str:
    return _SENTENCES[reason.cause][part].format(r=reason.result, detail=reason.detail)


def _what_was_tried(decision: Decision) -> list[str]:
    results = decision.results
    tried = ", ".join(dict.fromkeys(each.attack for each in results if each.outcome.status == "ok"))
    weakest = max((each.membership for each in results if each.membership), key=lambda test: test.auc_at_most)
    lines = [
        f"No attack ({tried}) rose above chance, while the same batches leaked without the defenses.",
        f"With {weakest.members} true and {weakest.non_members} unused records, the test of membership"
        f" rules out an AUC above {weakest.auc_at_most:.2f} at 95% confidence. Guessing gets 0.50.",
    ]
    if any(len(each.update.contributors) > 1 for each in results):
        lines.append("That holds for the mean's records as a whole. One client's may stand out more.")
    if weakest.auc_at_most > POLICY.tolerated_auc:
        lines.append("That is a wide margin. Capture more rounds to narrow it.")
    if trusted := ", ".join(dict.fromkeys(name for result in results for name in result.outcome.trusted)):
        lines.append(f"This rests on the plug-in's own claim of what it does, in `allow_for`: {trusted}.")
    return lines


def _what_leaked(result: AttackResult) -> str:
    what, knowledge = _what_was_found(result), result.method.knowledge
    if is_significant(result, POLICY):
        p_value = p_value_of(result, POLICY)
        what += " (p < 0.000001)" if p_value < 1e-6 else f" (p = {p_value:.1g})"
    elif result.evidence and result.evidence.proven:
        what += ", which the attack certifies and the truth bears out"
    given = ["candidate records" if each == "candidates" else f"the true {each}" for each in knowledge]
    if result.update.tampered:
        given.append("a tampered model, outside the honest-but-curious setting")
    if given:
        what += f", given {' and '.join(given)}"
    clients = len(result.update.contributors)
    source = f"the sum of {clients} clients' updates" if clients > 1 else "its update"
    return f"From {source} in round {result.round}, {result.attack} {what}."


def _what_was_found(result: AttackResult) -> str:
    def beside_chance(score: str) -> str:
        chance = result.chance_of(score)
        return f"{result.score(score) or 0:.0f} (chance {'unknown' if chance is None else f'{chance:.0f}'})"

    if not result.evidence:
        return _PROOFS[result.leak or ""]
    if result.linking and links(result, POLICY) and not is_significant(result, POLICY):
        return f"told which value stood in {result.linking.exposed} of {result.linking.of} records"
    if test := result.membership:
        return (
            f"told which records were trained on, with an AUC of {test.best_auc:.2f} (chance 0.50) and"
            f" {test.exposed_records.exposed} of {test.members} confirmed"
        )
    if result.leak == "text" and (score := text_score(result, POLICY)):
        return _TEXT_FINDINGS[score].format(beside_chance(score))
    return (
        f"named the batch's tokens, with a recovery of {beside_chance('token_recovery')} "
        f"and a precision of {beside_chance('token_precision')}"
    )
