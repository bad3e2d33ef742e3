"""The dozen lines that end a run: each verdict, and its findings."""

import shlex
from collections import defaultdict
from collections.abc import Sequence

from fedsim.report.verdicts import FIXED_SEED
from fedsim.store.evidence import Count
from fedsim.store.folder import RunFolder
from fedsim.store.results import INCONCLUSIVE, LEAKS, Finding, Harm, Results, Verdict

_HARMS: dict[Harm, str] = {
    "text": "records read",
    "words": "identifiers exposed as words",
    "membership": "records confirmed",
    "linking": "values linked to their record",
}
_CLIENTS_NAMED = 6


def verdict_lines(results: Results, folder: RunFolder) -> list[str]:
    """Clients with the same verdict share its lines, and their counts are summed."""
    alike = defaultdict(list)
    for verdict in results.verdicts:
        alike[verdict.verdict].append(verdict)
    lines = []
    for answer, group in alike.items():
        names = [each.client for each in group]
        more = len(names) - _CLIENTS_NAMED
        reasons = dict.fromkeys(
            reason
            for verdict in (group if answer == INCONCLUSIVE else group[:1])
            for reason in verdict.reasons
        )
        # The first client may be undefended, and then lacks it.
        if any(FIXED_SEED in each.reasons for each in group):
            reasons.pop(FIXED_SEED, None)
            reasons[FIXED_SEED] = None
        whose = f"{names[0]}: " if len(group) > 1 and answer != INCONCLUSIVE else ""
        named = ", ".join(names[:_CLIENTS_NAMED]) + (f" and {more} more" if more > 0 else "")
        lines.append(f"Verdict for {named}: {answer}. {whose}{' '.join(reasons)}")
        lines += [
            _finding_line(harm, group) for harm in _HARMS if all(harm in each.findings for each in group)
        ]
        if answer == INCONCLUSIVE:
            lines.append(
                "  Try: "
                + " ".join(dict.fromkeys(remedy for verdict in group for remedy in verdict.remedies))
            )
    if LEAKS in alike and folder.config.exists():
        lines.append(f"To find a defense that stops it: fedsim recommend {shlex.quote(str(folder.config))}")
    return lines


def _finding_line(harm: Harm, verdicts: Sequence[Verdict]) -> str:
    findings = [each.findings[harm] for each in verdicts]
    answer = LEAKS if any(each.verdict == LEAKS for each in findings) else findings[0].verdict
    controls = _counted(harm, Finding.counted_once(each.control for each in findings))
    counts, worst = (
        _counted(harm, Finding.counted_once(findings)),
        next(each for each in findings if each.verdict == answer),
    )
    # Neither a leak that no count shows nor an open question must read as good news.
    is_open = answer == INCONCLUSIVE and harm != "text"
    if not counts or is_open or (answer == LEAKS and counts.startswith("0 ")):
        counts = worst.summary
    return f"  {harm + ':':12}{answer + '.':15}{counts}{f' Undefended: {controls}' if controls else ''}"


def _counted(harm: Harm, findings: Sequence[Finding]) -> str:
    """What could be luck is not counted."""

    def count(finding: Finding) -> Count | None:
        count = Count.total(finding.by_type.values()) if by_value else finding.records
        return count and Count(exposed=count.exposed if finding.verdict == LEAKS else 0, of=count.of)

    by_value = harm in ("words", "linking") and any(each.by_type for each in findings)
    summed = Count.total(filter(None, map(count, findings)))
    what = "records with every word exposed" if harm == "words" and not by_value else _HARMS[harm]
    return f"{summed.exposed:,} of {summed.of:,} {what}." if summed.of else ""
