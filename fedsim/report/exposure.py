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
    # How many of the record's sensitive values were found, and how many it has.
    exposed: int = 0
    values: int = 0


def by_type(verdicts: Sequence[Verdict]) -> dict[str, dict[Harm, Exposure]]:
    """Summed over the clients, with the most exposed type first. What could be luck is not counted."""

    def summed(findings: Sequence[Finding | None], kind: str) -> Count | None:
        counts = [
            Count(
                exposed=finding.by_type[kind].exposed if finding.verdict == LEAKS else 0,
                of=finding.by_type[kind].of,
            )
            for finding in Finding.counted_once(findings)
            if kind in finding.by_type
        ]
        return Count.total(counts) if counts else None

    by_harm = defaultdict(list)
    for harm, finding in (pair for verdict in verdicts for pair in verdict.findings.items()):
        by_harm[harm].append(finding)
    every = [
        counted
        for harm_findings in by_harm.values()
        for finding in harm_findings
        for counted in (finding, finding.control)
        if counted
    ]
    table = {
        kind: {
            harm: Exposure(
                summed(harm_findings, kind), summed([each.control for each in harm_findings], kind)
            )
            for harm, harm_findings in by_harm.items()
        }
        for kind in sorted({kind for counted in every for kind in counted.by_type})
    }
    return dict(
        sorted(
            table.items(), key=lambda pair: -sum(each.sent.exposed for each in pair[1].values() if each.sent)
        )
    )


def most_exposed(rows: Sequence[AttackResult]) -> list[ExposedRecord]:
    records: dict[tuple[str, str], ExposedRecord] = {}
    for row in (row for row in rows if row.leak):
        for record in row.evidence.records if row.evidence else ():
            listed = records.setdefault((row.client, record.truth), ExposedRecord(row.client, record.truth))
            listed.read |= row.leak == "text" and (record.rougeL or 0) >= POLICY.readable
            listed.confirmed |= listed.read or bool(record.confirmed)
            listed.exposed = max(listed.exposed, sum(found for *_, found in record.entities))
            listed.values = max(listed.values, len(record.entities))
    exposed = [each for each in records.values() if each.confirmed or each.exposed]
    return sorted(exposed, key=lambda each: (-each.read, -each.confirmed, -each.exposed))[:_MOST_RECORDS]
