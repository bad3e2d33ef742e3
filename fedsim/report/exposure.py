"""Who is exposed: counts by type of sensitive value, and the records that gave away most."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedsim.decision.policy import POLICY
from fedsim.store.attack_result import AttackResult
from fedsim.store.evidence import Count
from fedsim.store.results import LEAKS, Finding, Harm, Verdict

_MOST_RECORDS = 10


class Exposure(NamedTuple):
    sent: Count | None
    undefended: Count | None


@dataclass
class ExposedRecord:
    client: str
    text: str
    read: bool = False
    confirmed: bool = False
    # Of its sensitive values.
    exposed: int = 0
    values: int = 0


def by_type(verdicts: Sequence[Verdict]) -> dict[str, dict[Harm, Exposure]]:
    """Summed over the clients, with the most exposed type first. What could be luck is not counted."""

    def summed(findings: Sequence[Finding | None], kind: str) -> Count | None:
        counts = [
            Count(
                exposed=each.by_type[kind].exposed if each.verdict == LEAKS else 0, of=each.by_type[kind].of
            )
            for each in Finding.counted_once(findings)
            if kind in each.by_type
        ]
        return Count.total(counts) if counts else None

    by_harm = defaultdict(list)
    for harm, finding in (pair for each in verdicts for pair in each.findings.items()):
        by_harm[harm].append(finding)
    every = [
        each for own in by_harm.values() for finding in own for each in (finding, finding.control) if each
    ]
    table = {
        kind: {
            harm: Exposure(summed(own, kind), summed([each.control for each in own], kind))
            for harm, own in by_harm.items()
        }
        for kind in sorted({kind for each in every for kind in each.by_type})
    }
    return dict(
        sorted(
            table.items(), key=lambda pair: -sum(each.sent.exposed for each in pair[1].values() if each.sent)
        )
    )


def most_exposed(rows: Sequence[AttackResult]) -> list[ExposedRecord]:
    records: dict[tuple[str, str], ExposedRecord] = {}
    for row in (row for row in rows if row.leak):
        for each in row.evidence.records if row.evidence else ():
            own = records.setdefault((row.client, each.truth), ExposedRecord(row.client, each.truth))
            own.read |= row.leak == "text" and (each.rougeL or 0) >= POLICY.readable
            own.confirmed |= own.read or bool(each.confirmed)
            own.exposed = max(own.exposed, sum(found for *_, found in each.entities))
            own.values = max(own.values, len(each.entities))
    exposed = [each for each in records.values() if each.confirmed or each.exposed]
    return sorted(exposed, key=lambda each: (-each.read, -each.confirmed, -each.exposed))[:_MOST_RECORDS]
