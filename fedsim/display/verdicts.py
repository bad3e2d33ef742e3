"""The dozen lines that end a run: the report's first page, for clients with the same answers together."""

import shlex

from fedsim.report import approval, rewriting
from fedsim.report.approval import Cell, Group, Line
from fedsim.report.verdicts import FIXED_SEED
from fedsim.store.folder import RunFolder
from fedsim.store.results import INCONCLUSIVE, LEAKS, PASSING, Harm, Results

_HARMS: dict[Harm, str] = {
    "text": "records read",
    "words": "identifiers exposed as words",
    "membership": "people confirmed",
    "linking": "values linked to their record",
    "extraction": "people with an identifier that the model writes",
}
_VALUES_NAMED = 5


def verdict_lines(results: Results, folder: RunFolder, may_show_text: bool = False) -> list[str]:
    groups, lines = approval.groups(results), []
    is_of_a_model = approval.is_of_a_model(results)
    for group in groups:
        first = group.lines[0]
        lines.append(_verdict_line(group))
        # A pass holds for all harms together, and rests on the test of membership.
        only_membership = first.answer in PASSING or is_of_a_model
        for harm in _HARMS:
            if (cell := first.cell(harm)) and (harm in ("membership", "extraction") or not only_membership):
                lines.append(_finding_line(harm, first, cell, "Control" if is_of_a_model else "Undefended"))
        lines += _rewriting_lines(group, may_show_text)
        lines.append(f"  Of 100 people, confirmed at 1% false alarms (the limit is {results.risk_limit:g}):")
        lines += map(_observer_line, group.lines)
        if first.answer == INCONCLUSIVE:
            remedies = dict.fromkeys(remedy for verdict in first.verdicts for remedy in verdict.remedies)
            lines.append(f"  Try: {' '.join(remedies)}")
    lines.append(f"{approval.unit(results)} {approval.false_alarms(groups)}".strip())
    lines += [f"Not tested. {gap}" for gap in approval.untested(results)]
    if any(each.verdict == LEAKS for each in results.verdicts) and folder.config.exists():
        lines.append(f"To find a defense that stops it: fedsim recommend {shlex.quote(str(folder.config))}")
    return lines


def _rewriting_lines(group: Group, may_show_text: bool) -> list[str]:
    lines = [f"  {question} {answer}" for question, answer in rewriting.answers(group.verdicts).items()]
    if values := [each.read for _, each in rewriting.values_read(group.verdicts)]:
        shown = "; ".join([*values[:_VALUES_NAMED], "..."] if len(values) > _VALUES_NAMED else values)
        lines[1] += f" Read: {shown}" if may_show_text else " The report names them."
    return lines


def _verdict_line(group: Group) -> str:
    answer, verdicts = group.lines[0].answer, group.lines[0].verdicts
    reasons = dict.fromkeys(
        reason for each in (verdicts if answer == INCONCLUSIVE else verdicts[:1]) for reason in each.reasons
    )
    # The first client may be undefended, and then lacks it.
    if any(FIXED_SEED in each.reasons for each in verdicts):
        reasons.pop(FIXED_SEED, None)
        reasons[FIXED_SEED] = None
    whose = f"{group.verdicts[0].client}: " if len(verdicts) > 1 and answer != INCONCLUSIVE else ""
    return f"Verdict for {group.name}: {answer}. {whose}{' '.join(reasons)}"


def _finding_line(harm: Harm, line: Line, cell: Cell, control: str) -> str:
    controls = [each.control for each in line.findings(harm) if each.control]
    undefended = _counted(harm, Cell.of(harm, controls)) if controls else ""
    # Only a leak is a bare count. Anything else needs the report's own sentence, which says what luck gives.
    found = _counted(harm, cell) or cell.worst.summary
    return (
        f"  {harm + ':':12}{cell.answer + '.':15}{found}{f' {control}: {undefended}' if undefended else ''}"
    )


def _counted(harm: Harm, cell: Cell) -> str:
    if cell.answer != LEAKS or not cell.count or not cell.count.exposed:
        return ""
    what = "records with every word exposed" if harm == "words" and not cell.by_value else _HARMS[harm]
    return f"{cell.count.exposed:,} of {cell.count.of:,} {what}."


def _observer_line(line: Line) -> str:
    measured = f"Measured: {approval.measured(line.risk)}." if line.risk else "Not measured."
    proved = f"Proved: at most {line.guarantee.ceiling:g}." if line.guarantee else "No ceiling is proved."
    return f"  {line.observer + ':':12}{line.answer + '.':15}{measured} {proved}"
