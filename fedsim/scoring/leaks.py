"""Which rows show a leak, and of what kind. docs/verdicts.md gives the rules."""

from collections import Counter
from collections.abc import Sequence

from fedsim.store.rows import Kind, Row

# The share of verdicts on updates without any signal that may say `leaks`.
FALSE_ALARM_RATE = 0.002
# With a batch of one, the p-value is at least one over the client's records. An exact hit counts from here.
_RARE_GUESS = 0.005
_NEARLY_WHOLE_P = 0.02
# In points above chance. They do not decide whether there is a leak, but whether to call it text.
TEXT_MARGINS = {"rougeL": 20, "nerr": 20, "best_rougeL": 35, "exact": 1}
# Stands in where the client has no other records to set a chance level.
_ASSUMED_CHANCE = {"exact": 0, "best_rougeL": 40}
_USUAL_CHANCE = 25


def mark_leaks(rows: Sequence[Row]) -> None:
    """Set each row's `leak`, with a Bonferroni correction for all the tests on its clients."""
    tests = Counter[str]()
    for row in rows:
        tests.update(dict.fromkeys(row.contributors, row.scored + bool(row.linking)))
    for row in rows:
        row.tests = max(1, *(tests[name] for name in row.contributors))
        row.leak = _leak_in(row)


def corrected(row: Row, p_value: float | None) -> float:
    return 1.0 if p_value is None else min(1.0, p_value * row.tests)


def margin(row: Row, score: str) -> float:
    value, chance = row.score(score), row.chance_of(score)
    if value is None:
        return 0.0
    return value - (_ASSUMED_CHANCE.get(score, _USUAL_CHANCE) if chance is None else chance)


def reads_like_text(row: Row) -> bool:
    return any(margin(row, score) >= least for score, least in TEXT_MARGINS.items())


def is_significant(row: Row) -> bool:
    told_apart = row.membership
    # Where the two sides differ by themselves, the attack has to beat the test that shows it.
    if told_apart and told_apart.unlike and told_apart.auc_interval[0] <= (told_apart.blind_auc or 0):
        return False
    return corrected(row, row.p_value) <= FALSE_ALARM_RATE


def links(row: Row) -> bool:
    return bool(row.linking and corrected(row, row.linking.p_value) <= FALSE_ALARM_RATE)


def _leak_in(row: Row) -> Kind | None:
    if row.status != "ok" or row.tokens == 0:
        return None
    if not row.scored:
        return row.kind if any(row.certified or ()) and row.tokens is None else None
    # Among few records a guess is often right, so an attack that may know them needs long odds too.
    telltale = bool(row.telltale and corrected(row, row.telltale.p) <= FALSE_ALARM_RATE)
    believed = row.knows_no_records or corrected(row, row.p_value) <= _RARE_GUESS
    nearly_whole = reads_like_text(row) and row.p_value is not None and row.p_value <= _NEARLY_WHOLE_P
    unguessable = row.few_records and believed and (row.stands_clear or telltale or nearly_whole)
    if not (is_significant(row) or row.proven or unguessable or links(row)):
        return None
    return "tokens" if row.kind == "text" and not reads_like_text(row) else row.kind
