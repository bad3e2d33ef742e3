"""For each kind of harm, the evidence that shows most of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from fedsim.decision.leaks import is_significant, links
from fedsim.decision.policy import Policy
from fedsim.decision.reasons import shows_a_sign
from fedsim.store.attack_result import AttackResult
from fedsim.store.evidence import Count, Kind
from fedsim.store.results import Harm


class Basis(Enum):
    """What a finding rests on."""

    RECORDS_READ = auto()
    WORDS_NAMED = auto()
    RANKING = auto()
    LINEUPS = auto()
    COMPLETIONS = auto()
    # Without the truth, a certificate shows a leak and not its size.
    PROOF = auto()


@dataclass(frozen=True)
class Exposure:
    """One harm, in the round where it is greatest."""

    basis: Basis
    result: AttackResult
    leaks: bool
    records: Count | None = None
    # Sensitive values, by their type.
    by_type: Mapping[str, Count] = field(default_factory=dict)
    # Where it is no leak: whether it is above chance all the same.
    is_sign: bool = False


def exposures(
    results: Sequence[AttackResult], test: AttackResult | None, policy: Policy
) -> dict[Harm, Exposure | None]:
    """None for a harm that no attack tested. `test` is the one of membership that the counts go by."""
    text, words = _text(results, policy), _words(results, policy)
    found: dict[Harm, Exposure | None] = {
        "text": text,
        "words": words,
        "membership": _membership(results, test, text, policy),
        "linking": _linking(results, text, policy),
    }
    # Only a model that writes has this harm.
    if extraction := _extraction(results, policy):
        found["extraction"] = extraction
    return found


def _extraction(results: Sequence[AttackResult], policy: Policy) -> Exposure | None:
    found = (
        Exposure(
            Basis.COMPLETIONS,
            each,
            bool(each.leak),
            test.exposed_records,
            test.by_type,
            shows_a_sign(each, policy),
        )
        for each in results
        if (test := each.extraction)
    )
    return _greatest(found, _records)


def _greatest(found: Iterable[Exposure], size: Callable[[Exposure], float]) -> Exposure | None:
    """An honest server's comes first, since it holds against more people."""
    return max(
        found,
        key=lambda each: (each.leaks, not each.result.update.tampered, size(each), -each.result.round),
        default=None,
    )


def _records(exposure: Exposure) -> int:
    return exposure.records.exposed if exposure.records else 0


def _proof(results: Sequence[AttackResult], kinds: tuple[Kind, ...]) -> Exposure | None:
    proofs = (
        Exposure(Basis.PROOF, result, True)
        for result in results
        if not result.evidence and result.leak in kinds
    )
    return next(proofs, None)


def _text(results: Sequence[AttackResult], policy: Policy) -> Exposure | None:
    found = []
    for result in results:
        if text := result.text:
            is_read = result.leak == "text"
            spans = {
                kind: Count(exposed=count.exposed if is_read else 0, of=count.of)
                for kind, count in text.exposed_spans.items()
            }
            sign = shows_a_sign(result, policy)
            found.append(Exposure(Basis.RECORDS_READ, result, is_read, text.exposed_records, spans, sign))
    return _greatest(found, _records) or _proof(results, ("text",))


def _words(results: Sequence[AttackResult], policy: Policy) -> Exposure | None:
    def size(exposure: Exposure) -> float:
        values = Count.total(exposure.by_type.values())
        return values.exposed if values.of else exposure.result.score("token_recovery") or 0

    found = (
        Exposure(
            Basis.WORDS_NAMED,
            result,
            bool(result.leak),
            words.exposed_records,
            words.exposed_spans,
            shows_a_sign(result, policy),
        )
        for result in results
        if (words := result.words)
    )
    return _greatest(found, size) or _proof(results, ("text", "tokens"))


def _membership(
    results: Sequence[AttackResult], test: AttackResult | None, text: Exposure | None, policy: Policy
) -> Exposure | None:
    ranking = None
    if test and test.membership:
        people = test.membership.exposed_records
        ranking = Exposure(Basis.RANKING, test, bool(test.leak), people, is_sign=shows_a_sign(test, policy))
    if ranking and ranking.leaks:
        return ranking
    if text and text.leaks and (text.basis is Basis.PROOF or _records(text)):
        return replace(text, by_type={})
    # Words that fit the true batch better than any other also tell which records it holds.
    for result in results:
        if result.words and result.leak and is_significant(result, policy):
            return Exposure(Basis.WORDS_NAMED, result, True)
    return ranking or _proof(results, ("membership",))


def _linking(results: Sequence[AttackResult], text: Exposure | None, policy: Policy) -> Exposure | None:
    if text and text.leaks and _records(text) and Count.total(text.by_type.values()).exposed:
        return text
    return lineups(results, policy)


def lineups(results: Sequence[AttackResult], policy: Policy) -> Exposure | None:
    found = (
        Exposure(Basis.LINEUPS, result, links(result, policy), linking, linking.by_type)
        for result in results
        if (linking := result.linking)
    )
    return _greatest(found, _records)
