"""Why the attacks' failure on an update would not show that it hides its text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedsim.scoring.leaks import corrected, reads_like_text
from fedsim.scoring.membership import auc_error
from fedsim.store.rows import DROWNING_SHARE, Control, Row

# A result this unlikely by chance is no leak yet, and no reassurance either.
_SIGN_P, _WEAK_TESTS_P, _FAINT_P = 0.01, 0.02, 0.1
_INVERTED_AUC = 0.4
# A membership test settles an update alone if it rules out this AUC, and has at most this standard error.
TOLERATED_AUC, _LARGEST_ERROR = 0.7, 0.1
# A control of few records cannot be significant. It counts as a success from this AUC on.
_WORKING_AUC = 0.9


class Doubt(NamedTuple):
    reason: str
    remedy: str


MEMBERSHIP_UNTESTED = Doubt(
    "No attack tested whether the update tells which records it holds.", "Run the default attacks."
)
_UNDEFENDED = Doubt(
    "No defense is known to have run, so the attacks' failure shows only their own limits.",
    "Capture a later round or a smaller batch, and name any defense that the clients run.",
)
_MORE_RECORDS = "Give the client more records, and keep some out of training with `split`."
_SMALLER = "Audit a smaller update, from one step, to test the defense itself."


def doubts_about(rows: Sequence[Row]) -> list[Doubt]:
    """`rows` are all attacks on one capture."""
    if any(row.status == "ok" and row.tokens is None for row in rows):
        return [
            Doubt(
                "There is no truth to score the attacks against.",
                "Record the truth on the clients and copy it to truth/.",
            )
        ]
    general, tests = list(_general(rows)), [row for row in rows if row.tests_membership]
    about_membership = [list(_about_membership(row)) for row in tests]
    fair = [row for row, own in zip(tests, about_membership, strict=True) if not own]
    # Whoever can rebuild a record can confirm it, so a strong test of membership answers for text too.
    if any(map(is_powerful, fair)) and not any(row.leak for row in rows):
        return general
    about_text = list(_about_text(rows))
    if any(row.leak == "text" for row in rows):
        return general + about_text
    if not tests:
        return (
            general
            + about_text
            + [MEMBERSHIP_UNTESTED] * (not about_text and not any(row.leak for row in rows))
        )
    # With few candidates, a failure must have a cause: without noise, all of the signal is still there.
    explained = not about_text and any(row.noise_share >= DROWNING_SHARE for row in fair)
    weak = [] if explained else [_too_weak(row) for row in fair if not is_powerful(row)]
    return [*general, *([] if fair else about_membership[0]), *weak, *about_text]


def is_powerful(row: Row) -> bool:
    own = row.membership
    return bool(
        own and own.auc_at_most <= TOLERATED_AUC and auc_error(own.members, own.non_members) <= _LARGEST_ERROR
    )


def is_within_reach(row: Row) -> bool:
    reach = row.reach
    return bool(reach and (row.tokens or 0) <= reach.tokens and row.local_steps <= reach.steps)


def _too_weak(row: Row) -> Doubt:
    assert row.membership
    return Doubt(
        f"With {row.membership.members} true and {row.membership.non_members} unused records,"
        f" {row.attack} cannot rule out an AUC of {row.membership.auc_at_most:.2f}.",
        f"Capture more rounds. {_MORE_RECORDS}",
    )


def _by_attack(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {row.attack: [each for each in rows if each.attack == row.attack] for row in rows}


def _general(rows: Sequence[Row]) -> Iterator[Doubt]:
    for name, tries in _by_attack(rows).items():
        quiet = [row for row in tries if row.scored and not row.leak]
        if all(row.status == "failed" for row in tries):
            yield Doubt(f"{name} crashed.", "Mend the cause, and attack again.")
        if any(any(row.certified or ()) for row in quiet):
            yield Doubt(
                f"The update proves what {name} found, but the truth does not hold it.",
                "Check that truth/ is that of these captures.",
            )
        if any(reads_like_text(row) or _ranks_members_first(row) for row in quiet):
            yield Doubt(
                f"{name} picked out the true batch, but among these records that may be luck.", _MORE_RECORDS
            )
        elif any(map(_shows_a_sign, quiet)):
            yield Doubt(
                f"{name} rose a little above chance.", "Capture more rounds, or give the attack more."
            )
    for claim in dict.fromkeys(
        row.control.false_claim for row in rows if row.control and row.control.false_claim
    ):
        yield Doubt(claim, "Correct its `allow_for`, and test it with check_defense.")


def _shows_a_sign(row: Row) -> bool:
    """A test of membership is not excused by the number of tests, unless it is strong enough to settle."""
    if not (own := row.membership):
        return corrected(row, row.p_value) <= _SIGN_P
    if own.auc_interval[1] < _INVERTED_AUC or (
        row.linking and corrected(row, row.linking.p_value) <= _SIGN_P
    ):
        return True
    # Without noise all of the signal is still in the update, so a fainter sign counts.
    if row.noise_share < DROWNING_SHARE:
        return own.p_value <= _FAINT_P
    return corrected(row, own.p_value) <= _SIGN_P if is_powerful(row) else own.p_value <= _WEAK_TESTS_P


def _ranks_members_first(row: Row) -> bool:
    if not (own := row.membership):
        return False
    simpler = own.baselines.values() if own.p_value <= _FAINT_P else ()
    return any(each.auc == 1 for each in (own, *simpler))


def _about_membership(row: Row) -> Iterator[Doubt]:
    if row.leak:
        yield Doubt(
            "The update tells which records it holds, so a stronger attack might rebuild them.",
            "Add a defense that hides membership.",
        )
        return
    if not row.membership:
        yield Doubt(
            f"{row.attack} could not compare true and unused records.", f"See its reason. {_MORE_RECORDS}"
        )
        return
    if row.membership.unlike:
        yield Doubt(
            "The unused records differ from the true ones even without the update.",
            "Take both from the same source, at random.",
        )
    yield from _about_the_attack(row)
    yield from _about_the_control(row, bool(row.control and _tells_members(row.control)))


def _tells_members(control: Control) -> bool:
    is_significant = control.p_value is not None and control.p_value <= _SIGN_P
    return bool(control.leak) or is_significant or (control.auc or 0) >= _WORKING_AUC


def _about_text(rows: Sequence[Row]) -> Iterator[Doubt]:
    rows = [row for row in rows if not row.tests_membership]
    for name, tries in _by_attack(rows).items():
        if (ran := [row for row in tries if row.status != "failed"]) and all(row.cut_short for row in ran):
            yield _starved(name)
    if not any(row.decisive for row in rows):
        yield Doubt("The strongest attack on text was not run.", "Run the default attacks.")
    own = [list(_about_a_reconstruction(row)) for row in rows if row.kind == "text" or row.decisive]
    # One attack that is known to work here, and works without the defenses, is a fair test.
    if all(own):
        yield from (doubt for each in own for doubt in each)


def _starved(name: str) -> Doubt:
    return Doubt(f"{name} had too small a budget.", f"Give {name} its default budget or more.")


def _about_a_reconstruction(row: Row) -> Iterator[Doubt]:
    name, reach = row.attack, row.reach
    if row.status != "ok":
        yield Doubt(
            f"{name} gave no result on this model and update.",
            "See its reason. A later round or another attack may apply.",
        )
        return
    if reach is None:
        yield Doubt(f"{name} does not state where it is known to work.", f"Give {name} a `reach`.")
    elif (row.tokens or 0) > reach.tokens:
        yield Doubt(
            f"The update holds more tokens than the {reach.tokens:,} for which {name} is known to work.",
            _SMALLER,
        )
    if reach and row.local_steps > reach.steps:
        yield Doubt(
            f"The update comes from {row.local_steps} local steps, and {name} is known to work for"
            f" {reach.steps}.",
            _SMALLER,
        )
    if row.nominal_records is not None and row.nominal_records < (row.true_records or 0):
        yield Doubt(
            "The update holds more records than its stated settings allow.",
            "Correct the batch size and the steps.",
        )
    yield from _about_the_attack(row)
    if row.leak != "text":
        yield from _about_the_control(row, bool(row.control and row.control.leak == "text"))


def _about_the_attack(row: Row) -> Iterator[Doubt]:
    if row.cut_short:
        yield _starved(row.attack)
    for weakness in row.weaknesses:
        yield Doubt(
            f"{row.attack} is weak against {weakness}.",
            "Treat this setting as untested, or add an attack made for it.",
        )
    if not row.adaptive:
        yield Doubt(
            f"{row.attack} did not allow for every defense.",
            "Give each defense an `allow_for`, and leave `adaptive` on.",
        )


def _about_the_control(row: Row, succeeded: bool) -> Iterator[Doubt]:
    if not row.defenses:
        yield _UNDEFENDED
    elif row.control is None:
        yield Doubt(
            f"{row.attack} was not tried on the same batches without the defenses.", "Leave `control` on."
        )
    elif not succeeded:
        yield Doubt(f"{row.attack} also fails on the same batches without the defenses.", _SMALLER)
