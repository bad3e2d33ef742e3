"""For each client: `leaks`, `no leak found` or `inconclusive`. docs/verdicts.md gives the rules.

It works on the rows of results.json alone, and its sentences never quote a record.
"""

from collections import defaultdict
from collections.abc import Sequence

from fedsim.scoring.doubts import MEMBERSHIP_UNTESTED, TOLERATED_AUC, Doubt, doubts_about, is_within_reach
from fedsim.scoring.findings import findings
from fedsim.scoring.leaks import TEXT_MARGINS, corrected, is_significant, links, margin
from fedsim.store.results import INCONCLUSIVE, LEAKS, NO_LEAK_FOUND, Verdict
from fedsim.store.rows import Row

_NOTHING_ATTACKED = Doubt(
    "No update with any of its text was attacked.", "List attacks, and capture a round that it takes part in."
)
_NEXT_STEP = "Run `fedsim recommend` on the config, to find the most accurate defense that stops it."
_TEXT_FINDINGS = {
    "rougeL": "rebuilt text with a ROUGE-L of {}",
    "nerr": "rebuilt sensitive entities, with an NERR of {}",
    "best_rougeL": "rebuilt a record with a ROUGE-L of {}",
    "exact": "rebuilt records word for word, with a share of {}",
}


def judge(clients: Sequence[str], rows: Sequence[Row], controls: Sequence[Row] = ()) -> list[Verdict]:
    undefended, verdicts = _by_client([], controls), []
    for name, own in _by_client(clients, rows).items():
        verdict = _verdict(name, own)
        verdict.findings = findings(verdict.verdict, own, undefended.get(name, []))
        verdicts.append(verdict)
    return verdicts


def beyond_reconstruction(rows: Sequence[Row]) -> set[str]:
    """The captures' clients with an update that is defended, unread, or beyond the text attacks' reach."""
    known = [row for row in rows if row.tokens and not row.tests_membership]
    read = {
        (row.client, row.round)
        for row in known
        if row.leak == "text" and not row.defenses and is_within_reach(row)
    }
    return {row.stored_as for row in known if (row.client, row.round) not in read}


def lacking_only_membership(rows: Sequence[Row]) -> set[str]:
    """The captures' clients that would get `no leak found`, had a test of membership failed too."""
    waiting = {each.client for each in judge([], rows) if each.reasons == [MEMBERSHIP_UNTESTED.reason]}
    return {row.stored_as for row in rows if waiting & set(row.contributors)}


def _by_client(clients: Sequence[str], rows: Sequence[Row]) -> dict[str, list[Row]]:
    by_client: dict[str, list[Row]] = {name: [] for name in clients}
    # Poisson sampling may draw an empty batch, which tests nothing.
    for row in (row for row in rows if row.tokens != 0):
        for name in row.contributors:
            by_client.setdefault(name, []).append(row)
    return by_client


def _verdict(client: str, rows: Sequence[Row]) -> Verdict:
    by_round = defaultdict(list)
    for row in rows:
        by_round[row.round].append(row)
    doubts = (
        [doubt for own in by_round.values() for doubt in doubts_about(own)] if rows else [_NOTHING_ATTACKED]
    )
    reasons, remedies = (list(dict.fromkeys(doubt[part] for doubt in doubts)) for part in (0, 1))
    p_value = min((corrected(row, row.p_value) for row in rows if row.p_value is not None), default=None)
    verdict = Verdict(client=client, verdict=INCONCLUSIVE, p_value=p_value, reasons=reasons, doubts=reasons)
    if leaking := [row for row in rows if row.leak]:
        worst = max(leaking, key=_gravity)
        verdict.verdict, verdict.leak, verdict.reasons = LEAKS, worst.leak, [_what_leaked(worst)]
        verdict.remedies = [_NEXT_STEP]
    elif doubts:
        verdict.remedies = remedies
    else:
        verdict.verdict, verdict.reasons = NO_LEAK_FOUND, _what_was_tried(rows)
    return verdict


def _gravity(row: Row) -> tuple[float, ...]:
    """An honest server's finding comes first, since it holds against more people."""
    kind = ("membership", "tokens", "text").index(row.leak or "")
    return not row.tampered, kind, row.kind == row.leak, margin(row, "rougeL"), margin(row, "auc")


def _what_was_tried(rows: Sequence[Row]) -> list[str]:
    tried = ", ".join(dict.fromkeys(row.attack for row in rows if row.status == "ok"))
    weakest = max((row.membership for row in rows if row.membership), key=lambda own: own.auc_at_most)
    lines = [
        f"No attack ({tried}) rose above chance, while the same batches leaked without the defenses.",
        f"With {weakest.members} true and {weakest.non_members} unused records, the test of membership"
        f" rules out an AUC above {weakest.auc_at_most:.2f} at 95% confidence. Guessing gets 0.50.",
    ]
    if any(len(row.contributors) > 1 for row in rows):
        lines.append("That holds for the mean's records as a whole. One client's may stand out more.")
    if weakest.auc_at_most > TOLERATED_AUC:
        lines.append("That is a wide margin. Capture more rounds to narrow it.")
    if trusted := ", ".join(dict.fromkeys(name for row in rows for name in row.trusted)):
        lines.append(f"This rests on the plug-in's own claim of what it does, in `allow_for`: {trusted}.")
    return lines


def _what_leaked(row: Row) -> str:
    what = _what_was_found(row)
    if is_significant(row):
        p_value = corrected(row, row.p_value)
        what += " (p < 0.000001)" if p_value < 1e-6 else f" (p = {p_value:.1g})"
    elif row.proven:
        what += ", which the attack certifies and the truth bears out"
    given = [f"the true {each}" for each in row.knowledge if each in ("labels", "lengths")]
    given += ["candidate records"] * ("candidates" in row.knowledge)
    given += ["a tampered model, outside the honest-but-curious setting"] * row.tampered
    clients = len(row.contributors)
    source = f"the sum of {clients} clients' updates" if clients > 1 else "its update"
    what += f", given {' and '.join(given)}" * bool(given)
    return f"From {source} in round {row.round}, {row.attack} {what}."


def _what_was_found(row: Row) -> str:
    def beside_chance(score: str) -> str:
        chance = row.chance_of(score)
        return f"{row.score(score) or 0:.0f} (chance {'unknown' if chance is None else f'{chance:.0f}'})"

    if not row.scored:
        return {
            "tokens": "read the batch's tokens",
            "text": "rebuilt records that the update proves",
            "membership": "confirmed candidates that the update proves",
        }[row.leak or ""]
    if row.linking and links(row) and not is_significant(row):
        return f"told which value stood in {row.linking.exposed} of {row.linking.of} records"
    if row.membership:
        return (
            f"told which records were trained on, with an AUC of {row.membership.best_auc:.2f} (chance 0.50)"
        )
    if row.leak == "tokens":
        return (
            f"named the batch's tokens, with a recovery of {beside_chance('token_recovery')} "
            f"and a precision of {beside_chance('token_precision')}"
        )
    score = next(score for score, least in TEXT_MARGINS.items() if margin(row, score) >= least)
    return _TEXT_FINDINGS[score].format(beside_chance(score))
