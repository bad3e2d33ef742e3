"""For each client: `leaks`, `no leak found` or `inconclusive`. docs/verdicts.md gives the rules.

It works on the rows of results.json alone, and its sentences never quote a record.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Row = dict[str, Any]
LEAKS, NO_LEAK_FOUND, INCONCLUSIVE = "leaks", "no leak found", "inconclusive"

# In points above chance: what counts as recovered text, and as a sign of it.
_TEXT_MARGINS = {"rougeL": 20, "nerr": 20, "best_rougeL": 35, "exact": 1}
_SIGN_SHARE = 0.25
_TOKEN_MARGIN, _CONFIRMING_PRECISION = 30, 90
_TELLTALE_P, _SIGN_P = 1e-3, 0.05
# Stands in where the client has no other records to set a chance level.
_ASSUMED_CHANCE = {"exact": 0, "best_rougeL": 40}
_USUAL_CHANCE = 25
_STRONGEST = "untangle"


class Doubt(NamedTuple):
    reason: str
    remedy: str


def margin(row: Row, score: str) -> float:
    if row.get(score) is None:
        return 0.0
    chance = row["chance"].get(score)
    return row[score] - (_ASSUMED_CHANCE.get(score, _USUAL_CHANCE) if chance is None else chance)


def leak_in(row: Row) -> str | None:
    """`text`, `tokens` or None."""
    if row["status"] != "ok" or row["tokens"] == 0:
        return None
    proven = row["kind"] if any(row["certified"] or ()) else None
    if not row["scored"]:
        return proven
    if any(margin(row, score) >= least for score, least in _TEXT_MARGINS.items()):
        return "text"
    whole_set = min(margin(row, "token_recovery"), margin(row, "token_precision")) >= _TOKEN_MARGIN
    # On templated text, even the exact set may lie little above chance.
    confirmed = proven and (row["token_precision"] or 0) >= _CONFIRMING_PRECISION
    return "tokens" if whole_set or confirmed or row["telltale"]["p"] < _TELLTALE_P else None


def judge(clients: Sequence[str], rows: Sequence[Row]) -> list[Row]:
    by_client: dict[str, list[Row]] = {name: [] for name in clients}
    # Poisson sampling may draw an empty batch, which tests nothing.
    for row in (row for row in rows if row["tokens"] != 0):
        for name in row["contributors"]:
            by_client.setdefault(name, []).append(row)
    return [{"client": name, **_verdict(own)} for name, own in by_client.items()]


def _verdict(rows: Sequence[Row]) -> Row:
    by_round = defaultdict(list)
    for row in rows:
        by_round[row["round"]].append(row)
    doubts = list(dict.fromkeys(doubt for own in by_round.values() for doubt in _doubts(own)))
    if not rows:
        doubts = [
            Doubt(
                "No update with any of its text was attacked.",
                "List attacks, and capture a round that it takes part in.",
            )
        ]
    leaking = [row for row in rows if leak_in(row)]
    if leaking:
        # An honest server's finding comes first, since it holds against more people.
        worst = max(
            leaking,
            key=lambda row: (
                not row["tampered"],
                leak_in(row) == "text",
                margin(row, "rougeL"),
                row["kind"] == "tokens",
            ),
        )
        return {
            "verdict": LEAKS,
            "leak": leak_in(worst),
            "reasons": [_finding(worst)],
            # Why the leak may be larger than its scores say.
            "doubts": [doubt.reason for doubt in doubts],
            "try": [],
        }
    if doubts:
        reasons, remedies = (list(dict.fromkeys(part)) for part in zip(*doubts, strict=True))
        return {"verdict": INCONCLUSIVE, "leak": None, "reasons": reasons, "doubts": reasons, "try": remedies}
    tried = ", ".join(dict.fromkeys(row["attack"] for row in rows if row["status"] == "ok"))
    reason = f"No attack ({tried}) rose above chance, while the same batches came back without the defenses."
    return {"verdict": NO_LEAK_FOUND, "leak": None, "reasons": [reason], "doubts": [], "try": []}


def _finding(row: Row) -> str:
    def beside_chance(score: str) -> str:
        chance = row["chance"].get(score)
        return f"{row[score]:.0f} (chance {'unknown' if chance is None else f'{chance:.0f}'})"

    if not row["scored"] and row["kind"] == "tokens":
        what = "read the batch's tokens"
    elif not row["scored"]:
        what = "rebuilt records that the update proves"
    elif leak_in(row) == "tokens":
        what = (
            f"named the batch's tokens, with a recovery of {beside_chance('token_recovery')} "
            f"and a precision of {beside_chance('token_precision')}"
        )
    elif margin(row, "best_rougeL") - margin(row, "rougeL") > _TEXT_MARGINS["rougeL"]:
        what = f"rebuilt a record with a ROUGE-L of {beside_chance('best_rougeL')}"
    elif margin(row, "rougeL") < _TEXT_MARGINS["rougeL"] and margin(row, "nerr") >= _TEXT_MARGINS["nerr"]:
        what = f"rebuilt sensitive entities, with an NERR of {beside_chance('nerr')}"
    else:
        what = f"rebuilt text with a ROUGE-L of {beside_chance('rougeL')}"
    given = [f"the true {each}" for each in row["knowledge"]]
    if row["tampered"]:
        given.append("a tampered model, outside the honest-but-curious setting")
    if given:
        what += f", given {' and '.join(given)}"
    clients = len(row["contributors"])
    source = f"the sum of {clients} clients' updates" if clients > 1 else "its update"
    return f"From {source} in round {row['round']}, {row['attack']} {what}."


_UNDEFENDED = Doubt(
    "No defense is known to have run, so the attacks' failure shows only their own limits.",
    "Capture a later round or a smaller batch, and name any defense that the clients run.",
)


def _doubts(rows: Sequence[Row]) -> Iterator[Doubt]:
    """Why the failure of these attacks, all on one capture, would not show that it hides its text."""
    if any(row["status"] == "ok" and not row["scored"] for row in rows):
        yield Doubt(
            "There is no truth to score the attacks against.",
            "Record the truth on the clients and copy it to truth/.",
        )
        return
    attacks = {row["attack"]: [each for each in rows if each["attack"] == row["attack"]] for row in rows}
    for name, tries in attacks.items():
        if all(row["status"] == "failed" for row in tries):
            yield Doubt(f"{name} crashed.", "Mend the cause, and attack again.")
        elif all(row["cut_short"] for row in tries if row["status"] != "failed"):
            yield _starved(name)
        if any(row["scored"] and any(row["certified"] or ()) and not leak_in(row) for row in tries):
            yield Doubt(
                f"The update proves what {name} found, but the truth does not hold it.",
                "Check that truth/ is that of these captures.",
            )
        if any(map(_shows_signs, tries)):
            yield Doubt(
                f"{name} rose a little above chance.", "Capture more rounds, or give the attack more."
            )
    if _STRONGEST not in attacks:
        yield Doubt(
            f"{_STRONGEST}, the strongest attack here, was not run.", f"Add {_STRONGEST} to the attacks."
        )
    on_text = [list(_doubts_of(row)) for row in rows if row["kind"] == "text" or row["attack"] == _STRONGEST]
    # One attack that is known to work here, and works without the defenses, is a fair test.
    if all(on_text):
        yield from (doubt for own in on_text for doubt in own)


def _starved(name: str) -> Doubt:
    return Doubt(f"{name} had too small a budget.", f"Give {name} its default budget or more.")


def _shows_signs(row: Row) -> bool:
    if not row["scored"]:
        return False
    faint = any(margin(row, score) >= _SIGN_SHARE * least for score, least in _TEXT_MARGINS.items())
    return not leak_in(row) and (faint or row["telltale"]["p"] < _SIGN_P)


def _doubts_of(row: Row) -> Iterator[Doubt]:
    name, reach = row["attack"], row["reach"]
    smaller = "Audit a smaller update, from one step, to test the defense itself."
    if row["status"] != "ok":
        yield Doubt(
            f"{name} gave no result on this model and update.",
            "See its reason. A later round or another attack may apply.",
        )
        return
    if row["cut_short"]:
        yield _starved(name)
    if reach is None:
        yield Doubt(f"{name} does not state where it is known to work.", f"Give {name} a `reach`.")
    elif row["tokens"] > reach["tokens"]:
        yield Doubt(
            f"The update holds more tokens than the {reach['tokens']:,} for which {name} is known to work.",
            smaller,
        )
    if reach and row["local_steps"] > reach["steps"]:
        yield Doubt(
            f"The update comes from {row['local_steps']} local steps, and {name} is known to work for"
            f" {reach['steps']}.",
            smaller,
        )
    if row["nominal_records"] is not None and row["nominal_records"] < len(row["records"]):
        yield Doubt(
            "The update holds more records than its stated settings allow.",
            "Correct the batch size and the steps.",
        )
    for weakness in row["weaknesses"]:
        yield Doubt(
            f"{name} is weak against {weakness}.",
            "Treat this setting as untested, or add an attack made for it.",
        )
    if not row["adaptive"]:
        yield Doubt(
            f"{name} did not allow for every defense.",
            "Give each defense an `allow_for`, and leave `adaptive` on.",
        )
    if leak_in(row) == "text":
        return
    if not row["defenses"]:
        yield _UNDEFENDED
    elif row["control"] is None:
        yield Doubt(f"{name} was not tried on the same batches without the defenses.", "Leave `control` on.")
    elif row["control"]["leak"] != "text":
        yield Doubt(f"{name} also fails to rebuild the same batches without the defenses.", smaller)
