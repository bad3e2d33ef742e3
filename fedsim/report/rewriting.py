"""Whether it is enough to remove the names: the answers where a defense rewrites records."""

from collections.abc import Sequence

from fedsim.report.approval import Cell
from fedsim.store.evidence import Count
from fedsim.store.results import LEAKS, Finding, Harm, Identifiers, ReadValue, Verdict


def answers(verdicts: Sequence[Verdict]) -> dict[str, str]:
    """By question, for these clients together. Empty if none rewrites. No answer quotes a value."""
    if not (own := [(each, each.rewriting) for each in verdicts if each.rewriting]):
        return {}
    counts = [rewriting.identifiers for _, rewriting in own]
    return {
        "How many identifiers were missed?": _missed(counts),
        "How many of those did the server read?": _read(counts) + _read_back(counts),
        "What did it read of the rewritten text?": _worst("text", [each.text for _, each in own]),
        "Can a rewritten record be confirmed?": _worst(
            "membership", [verdict.findings["membership"] for verdict, _ in own]
        ),
        "Can its person be picked from a lineup?": _worst("linking", [each.lineup for _, each in own]),
    }


def values_read(verdicts: Sequence[Verdict]) -> list[tuple[str, ReadValue]]:
    """With its client's name. A redacted copy has none."""
    return [
        (verdict.client, value)
        for verdict in verdicts
        if verdict.rewriting
        for value in verdict.rewriting.identifiers.values_read
    ]


def _missed(counts: Sequence[Identifiers]) -> str:
    if not (marked := sum(each.marked for each in counts)):
        return "It is unknown, since nothing is marked in the records that were trained on. Set `sensitive`."
    missed, in_part = sum(each.missed for each in counts), sum(each.missed_in_part for each in counts)
    parts = f", and parts of {in_part:,} more" if in_part else ""
    return f"{missed:,} of the {marked:,} marked values in the training stayed in the text{parts}."


def _read(counts: Sequence[Identifiers]) -> str:
    if not any(each.missed or each.missed_in_part for each in counts):
        return "No marked value was left as it was."
    read, as_words = Count.total(each.read for each in counts), sum(each.read_as_words for each in counts)
    if not read.of:
        return "It is open, since no attack on text or words was scored on an update that held one."
    words = f" It listed every token of {as_words:,} more." if as_words else ""
    return f"The attacked updates held {read.of:,}, and it read {read.exposed:,} in their record.{words}"


def _read_back(counts: Sequence[Identifiers]) -> str:
    values = sum(each.read_back for each in counts)
    return f" But the rewriting can be undone, which gave away {values:,}." if values else ""


def _worst(harm: Harm, findings: Sequence[Finding]) -> str:
    worst = Cell.of(harm, findings).worst
    which = "At the most exposed client: " if len(findings) > 1 else ""
    yes = "Yes. " if worst.verdict == LEAKS and harm != "text" else ""
    return f"{yes}{which}{worst.summary}"
