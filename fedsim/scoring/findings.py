"""One finding for each kind of harm, counted in records and in the sensitive values that they hold."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from fedsim.scoring.leaks import is_significant, links
from fedsim.store.results import INCONCLUSIVE, LEAKS, NO_LEAK_FOUND, Answer, Finding, Harm
from fedsim.store.rows import Count, Membership, Row

QUESTIONS: dict[Harm, str] = {
    "text": "Can the server read records?",
    "words": "Can it list the words and identifiers in them?",
    "membership": "Can it confirm that a record was used?",
    "linking": "Can it tell whose record it is?",
}
_TYPES_NAMED = 3


def findings(overall: Answer, rows: Sequence[Row], controls: Sequence[Row]) -> dict[Harm, Finding]:
    """Each harm implies that membership shows, so they are ruled out together or not at all."""
    found = {}
    for harm, find in _FINDERS.items():
        own = find(rows) or Finding(verdict=INCONCLUSIVE, summary=_UNTESTED[harm])
        if overall == NO_LEAK_FOUND:
            own.verdict = NO_LEAK_FOUND
            own.summary = own.summary if own.round else "Not even the use of a record could be confirmed."
        elif own.verdict == INCONCLUSIVE and own.round:
            own.summary += " A stronger attack might do better."
        own.control = find(controls)
        found[harm] = own
    return found


def _worst(rows: Sequence[Row], leaks: Callable[[Row], bool], count: Callable[[Row], Count]) -> Row | None:
    return max(
        rows, key=lambda row: (leaks(row), not row.tampered, count(row).exposed, -row.round), default=None
    )


def _records(row: Row) -> Count:
    return row.exposed_records or Count(exposed=0, of=0)


def total(counts: Iterable[Count]) -> Count:
    listed = list(counts)
    return Count(exposed=sum(each.exposed for each in listed), of=sum(each.of for each in listed))


def counted_once(findings: Iterable[Finding | None]) -> list[Finding]:
    """Of several clients' findings on one harm, those that can be summed."""
    return list({(each.update, each.round): each for each in findings if each and each.update}.values())


def _share(count: Count, noun: str) -> str:
    return f"{count.exposed:,} of {count.of:,} {noun}{'s' * (count.of != 1)}"


def _values(counts: Mapping[str, Count]) -> str:
    """Such as: 58 of 60 sensitive values (name 41 of 43, date 17 of 17)."""
    ranked = sorted(counts.items(), key=lambda pair: -pair[1].exposed)
    if not ranked[0][1].exposed:
        return _share(total(counts.values()), "sensitive value")
    named = [f"{kind} {own.exposed:,} of {own.of:,}" for kind, own in ranked[:_TYPES_NAMED]]
    named += ["and more"] * (len(ranked) > _TYPES_NAMED)
    return f"{_share(total(counts.values()), 'sensitive value')} ({', '.join(named)})"


def _finding(row: Row, leaks: bool, summary: str, by_type: Mapping[str, Count]) -> Finding:
    if not leaks and (_records(row).exposed or total(by_type.values()).exposed):
        summary += " Guessing could do as well."
    return Finding(
        verdict=LEAKS if leaks else INCONCLUSIVE,
        summary=summary + " The server had tampered with the model." * row.tampered,
        update=row.client,
        round=row.round,
        records=row.exposed_records,
        by_type={kind: Count(exposed=own.exposed, of=own.of) for kind, own in by_type.items()},
    )


def _uncounted(rows: Sequence[Row], kinds: tuple[str, ...]) -> Finding | None:
    """Without the truth, a proof shows a leak and not its size."""
    for row in (row for row in rows if not row.scored and row.leak in kinds):
        return Finding(
            verdict=LEAKS,
            summary="The update proves it. Without the truth, nothing is counted.",
            round=row.round,
        )
    return None


def _text(rows: Sequence[Row]) -> Finding | None:
    row = _worst(
        [row for row in rows if row.scored and row.kind == "text"], lambda row: row.leak == "text", _records
    )
    if row is None:
        return _uncounted(rows, ("text",))
    summary = f"{_share(_records(row), 'record')} came back whole or nearly so"
    if row.leak == "text" and _records(row).exposed < _records(row).of:
        summary += ", and parts of others"
    is_read = row.leak == "text"
    spans = {kind: Count(exposed=own.exposed * is_read, of=own.of) for kind, own in row.exposed_spans.items()}
    return _finding(row, is_read, summary + ".", spans)


def _words(rows: Sequence[Row]) -> Finding | None:
    def spans(row: Row) -> Count:
        return (
            total(row.exposed_spans.values())
            if row.exposed_spans
            else Count(exposed=round(row.token_recovery or 0), of=100)
        )

    row = _worst(
        [row for row in rows if row.scored and row.kind != "membership"], lambda row: bool(row.leak), spans
    )
    if row is None:
        return _uncounted(rows, ("text", "tokens"))
    values = f"{_values(row.exposed_spans)} and " if row.exposed_spans else ""
    summary = f"{values}{row.token_recovery or 0:.0f}% of all words were exposed."
    return _finding(row, bool(row.leak), summary, row.exposed_spans)


def _membership(rows: Sequence[Row]) -> Finding | None:
    row = _worst([row for row in rows if row.membership], lambda row: bool(row.leak), _records)
    if row and row.membership and row.leak:
        return _finding(row, True, _ranking(row, row.membership), {})
    if (read := _text(rows)) and read.verdict == LEAKS:
        return read.model_copy(
            update={"summary": "A record that can be read is confirmed with that.", "by_type": {}}
        )
    # Tokens that fit the true batch better than any other also tell which records it holds.
    if (
        named := next((each for each in rows if each.leak == "tokens" and is_significant(each)), None)
    ) and not row:
        return Finding(
            verdict=LEAKS, summary="The exposed words tell which records were used.", round=named.round
        )
    if row is None or row.membership is None:
        return _uncounted(rows, ("membership",))
    return _finding(row, False, _ranking(row, row.membership), {})


def _ranking(row: Row, own: Membership) -> str:
    return (
        f"It ranks a used record above an unused one {own.best_auc:.0%} of the time, where guessing gets 50%."
        " If it may wrongly accuse 1 unused record in 100, it confirms"
        f" {_share(_records(row), 'tested record')}."
    )


def _linking(rows: Sequence[Row]) -> Finding | None:
    read = _text(rows)
    in_place = read and read.verdict == LEAKS and total(read.by_type.values()).exposed
    if read and in_place and read.records and read.records.exposed:
        return read.model_copy(
            update={"summary": f"{_values(read.by_type)} came back inside their own record."}
        )
    row = _worst([row for row in rows if row.linking], links, lambda row: row.linking or _records(row))
    if row is None or row.linking is None:
        return None
    picked = _values(row.linking.by_type) if links(row) else _share(row.linking, "sensitive value")
    guessed = row.linking.chance * row.linking.of
    summary = f"It matched {picked} to their own record, where guessing matches {guessed:.0f}."
    finding = _finding(row, links(row), summary, row.linking.by_type)
    return finding.model_copy(
        update={"summary": summary, "records": Count(exposed=row.linking.exposed, of=row.linking.of)}
    )


_FINDERS: dict[Harm, Callable[[Sequence[Row]], Finding | None]] = {
    "text": _text,
    "words": _words,
    "membership": _membership,
    "linking": _linking,
}
_UNTESTED: dict[Harm, str] = {
    "text": "No attack on text was scored on this update.",
    "words": "No attack on words was scored on this update.",
    "membership": "No test of membership was scored on this update.",
    "linking": "It was not tested. That takes an update of 30 records or more, with sensitive values marked.",
}
