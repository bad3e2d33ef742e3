"""What an officer approves from: who can learn what, the risk, its unit, and what was not tested.

The report's first page and the terminal's last lines both show it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fedsim.report.privacy import proof
from fedsim.report.wording import OBSERVER_NAMES, either
from fedsim.store.attack_result import OBSERVERS, RELEASED
from fedsim.store.evidence import Count
from fedsim.store.results import (
    INCONCLUSIVE,
    LEAKS,
    NO_LEAK_FOUND,
    WITHIN_LIMIT,
    Answer,
    Finding,
    Guarantee,
    Harm,
    ObserverVerdict,
    Results,
    Risk,
    Verdict,
)

_CLIENTS_NAMED = 6
# Gravest first.
_HEADLINES: dict[tuple[Answer, str | None], str] = {
    (LEAKS, "text"): "{who} can read private text{source}.",
    (LEAKS, "extraction"): "{who} can make the model write private identifiers{source}.",
    (LEAKS, "tokens"): "{who} can read private words{source}.",
    (LEAKS, "membership"): "{who} can confirm who is in the data{source}.",
    (INCONCLUSIVE, None): "It is open what {who} can learn{source}.",
    (NO_LEAK_FOUND, None): "No leak was found to {who}{source}. A stronger attack still might find one.",
    (WITHIN_LIMIT, None): "What {who} can learn{source} is proved to be within the limit.",
}
_GRAVITY = (LEAKS, INCONCLUSIVE, NO_LEAK_FOUND, WITHIN_LIMIT)
# The picture's axis ends at the first of these that leaves room.
_AXIS_ENDS = (20, 40, 100)


@dataclass(frozen=True)
class Cell:
    """One harm. `count` is of what was found, whether or not luck explains it."""

    answer: Answer
    tested: bool
    count: Count | None
    # Whether it counts sensitive values. If not, records.
    by_value: bool
    # The finding that speaks for the others.
    worst: Finding

    @classmethod
    def of(cls, harm: Harm, findings: Sequence[Finding]) -> "Cell":
        worst = min(
            findings,
            key=lambda each: (_GRAVITY.index(each.verdict), -(each.records.exposed if each.records else -1)),
        )
        counted = Finding.counted_once(findings)
        by_value = harm in ("words", "linking") and any(each.by_type for each in counted)
        counts = []
        for finding in counted:
            if count := Count.total(finding.by_type.values()) if by_value else finding.records:
                # A leak's count takes in nothing from clients where it could be luck.
                is_luck = worst.verdict == LEAKS and finding.verdict != LEAKS
                counts.append(Count(exposed=0 if is_luck else count.exposed, of=count.of))
        total, tested = Count.total(counts), any(each.round is not None for each in findings)
        return cls(worst.verdict, tested, total if total.of else None, by_value, worst)


@dataclass(frozen=True)
class Line:
    """One observer, against clients that share its answer."""

    observer: str
    verdicts: list[ObserverVerdict]

    @property
    def answer(self) -> Answer:
        return self.verdicts[0].verdict

    def findings(self, harm: Harm) -> list[Finding]:
        return [each.findings[harm] for each in self.verdicts if harm in each.findings]

    def cell(self, harm: Harm) -> Cell | None:
        return Cell.of(harm, findings) if (findings := self.findings(harm)) else None

    @property
    def risk(self) -> Risk | None:
        """The most exposed client's."""
        risks = (each.risk for each in self.verdicts if each.risk)
        return max(risks, key=lambda risk: (risk.interval[0], risk.measured), default=None)

    @property
    def guarantee(self) -> Guarantee | None:
        """The weakest, if all have one."""
        proved = [each.guarantee for each in self.verdicts if each.guarantee]
        return max(proved, key=lambda each: each.ceiling) if len(proved) == len(self.verdicts) else None


@dataclass(frozen=True)
class Group:
    verdicts: list[Verdict]
    lines: list[Line]

    @property
    def name(self) -> str:
        return _named([each.client for each in self.verdicts])


def has_answers(results: Results) -> bool:
    """A proof is an answer even where nothing was attacked."""
    return any(results.attacks or each.observers[RELEASED].guarantee for each in results.verdicts)


def is_of_a_model(results: Results) -> bool:
    """Whether a finished model was audited, with no federation behind it."""
    return not results.rounds and {row.update.observer for row in results.attacks} == {RELEASED}


def tests_extraction(results: Results) -> bool:
    return any(row.extraction for row in results.attacks)


def observers_of(results: Results) -> tuple[str, ...]:
    return (RELEASED,) if is_of_a_model(results) else OBSERVERS


def groups(results: Results, apart: int = 0) -> list[Group]:
    """Clients with the same answers share their lines, unless there are no more than `apart`."""
    observers, alike = observers_of(results), defaultdict(list)
    for verdict in results.verdicts:
        answers = tuple(verdict.observers[name].verdict for name in observers)
        alike[verdict.client if len(results.verdicts) <= apart else answers].append(verdict)
    return [
        Group(verdicts, [Line(name, [each.observers[name] for each in verdicts]) for name in observers])
        for verdicts in alike.values()
    ]


def headline(results: Results) -> str:
    """The gravest answer against each observer."""
    if not has_answers(results):
        return "Nothing was attacked."
    observers, clients = defaultdict(list), len(results.verdicts)
    for name in observers_of(results):
        answers = [
            (each.verdict, each.leak or "membership") if each.verdict == LEAKS else (each.verdict, None)
            for each in (verdict.observers[name] for verdict in results.verdicts)
        ]
        gravest = next(answer for answer in _HEADLINES if answer in answers)
        observers[gravest, answers.count(gravest)].append(OBSERVER_NAMES[name])
    sentences = (
        _HEADLINES[answer].format(
            who=either(names), source=f" from {count} of {clients} clients" if clients > 1 else ""
        )
        for (answer, count), names in observers.items()
    )
    return " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)


def axis_end(shown: Sequence[Group], limit: float) -> int:
    """Without a ceiling the risk may be 100, and the picture must show that."""
    lines = [line for group in shown for line in group.lines]
    highest = max(
        limit,
        *(line.risk.interval[1] if line.risk else 0 for line in lines),
        *(line.guarantee.ceiling if line.guarantee else 100 for line in lines),
    )
    return next((end for end in _AXIS_ENDS if highest < end), _AXIS_ENDS[-1])


def measured(risk: Risk) -> str:
    figures = (f"{round(each, 1 if each < 10 else 0):g}" for each in (risk.measured, *risk.interval))
    return "{} ({} to {})".format(*figures)


def false_alarms(shown: Sequence[Group]) -> str:
    """Empty where every test could keep to 1%."""
    risks = [line.risk for group in shown for line in group.lines if line.risk]
    worst = max(risks, key=lambda risk: risk.false_alarms, default=None)
    if not worst or round(worst.false_alarms, 1) <= 1:
        return ""
    return (
        f"With {worst.unused_people:,} unused people to compare, the true rate of false alarms is up to"
        f" {worst.false_alarms:.1f}%."
    )


def unit(results: Results) -> str:
    by_person = {each.name for each in results.clients if each.unit == "person"}
    alone = "each record counts as one person, and someone with several records is at more risk."
    if not by_person:
        return alone.capitalize()
    others = [each.name for each in results.clients if each.name not in by_person]
    together = "A person's records count together, as far as the data says whose they are."
    return f"{together} At {len(others)} of the clients, {alone}" if others else together


def proofs(results: Results) -> list[str]:
    """What each ceiling rests on, and why differential privacy gave none."""
    clients: dict[str, list[str]] = defaultdict(list)
    for client in results.clients:
        if sentence := proof(client, results.private_seed_fixed):
            clients[sentence].append(client.name)
    return [
        sentence if len(names) == len(results.clients) else f"{_named(names)}: {sentence}"
        for sentence, names in clients.items()
    ]


def untested(results: Results) -> list[str]:
    """Each sentence once, with the observers and the clients that it holds for, unless that is all."""
    names, attacked = observers_of(results), {row.update.observer for row in results.attacks}
    clients: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        for verdict in results.verdicts:
            for sentence in verdict.observers[name].untested if name in attacked else ["No attack was run."]:
                clients[sentence, name].append(verdict.client)
    observers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (sentence, name), some in clients.items():
        whose = f"against {_named(some)}" if len(some) < len(results.verdicts) else ""
        observers[sentence, whose].append(OBSERVER_NAMES[name])
    lines = []
    for (sentence, whose), some in observers.items():
        scope = f"{f'as {either(some)}' if len(some) < len(names) else ''} {whose}".strip()
        lines.append(f"{scope[0].upper()}{scope[1:]}: {sentence}" if scope else sentence)
    if is_of_a_model(results):
        lines.append("What anyone saw during the training.")
    if any("prompts" in row.method.knowledge for row in results.attacks):
        lines.append("What the model writes on other prompts than the starts of records, or when it samples.")
    return lines


def _named(clients: Sequence[str]) -> str:
    more = len(clients) - _CLIENTS_NAMED
    return ", ".join(clients[:_CLIENTS_NAMED]) + (f" and {more} more" if more > 0 else "")
