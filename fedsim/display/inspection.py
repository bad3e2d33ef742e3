"""The summary of a source, laid out for the terminal."""

from typing import Any

from rich.table import Table
from rich.text import Text

from fedsim.base import terminal
from fedsim.data.encoding import Coverage, share
from fedsim.data.records import PAIR_DIVIDER, PAIR_SEPARATOR, Record
from fedsim.data.tags import outermost

_COUNTS_SHOWN = 12
_EXAMPLE_CHARACTERS = 400
_PEOPLE_BY = {"column": "as `person` names them", "document": "one a document", "text": "one a distinct text"}


def show_summary(summary: dict[str, Any]) -> None:
    lengths = summary["characters"]
    fields = "; ".join(f"{role}: {', '.join(names)}" for role, names in summary["fields"].items() if names)
    facts = {
        "File": summary["path"],
        "Format": summary["format"],
        "Encoding": summary["encoding"],
        "Fields": fields,
        "Records": f"{summary['records']:,}",
        "People": _people(summary),
        "Labels": _counts(summary["labels"]) or "none",
        "Entities": _total(summary["entity_types"]) or "none",
        "Sensitive": _total(summary["sensitive_types"]),
        "Characters": f"{lengths['min']:,} to {lengths['max']:,}, median {lengths['median']:,}",
        "Model": f"{summary['model']}, max_length {summary['max_length']}",
    }
    if summary["coverage"]:
        facts |= _coverage_facts(Coverage(**summary["coverage"]), summary["records"])
    facts["Windows"] = f"{summary['windows']:,}" if "windows" in summary else ""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in facts.items():
        if value:
            table.add_row(name, terminal.plain(value))
    terminal.out.print(table)
    for example in summary["examples"]:
        terminal.out.print()
        terminal.out.print(_marked_up(Record.from_json(example)))
    if summary["remarks"]:
        terminal.out.print()
    for remark in summary["remarks"]:
        terminal.out.print(terminal.plain(remark), soft_wrap=True)


def _people(summary: dict[str, Any]) -> str:
    most = summary["most_records_of_a_person"]
    largest = f", with up to {most:,} records each" if most > 1 else ""
    return f"{summary['people']:,}, {_PEOPLE_BY[summary['people_by']]}{largest}"


def _counts(counts: dict[str, int]) -> str:
    shown = ", ".join(f"{name} ({count:,})" for name, count in list(counts.items())[:_COUNTS_SHOWN])
    return shown + (f" and {len(counts) - _COUNTS_SHOWN:,} more" if len(counts) > _COUNTS_SHOWN else "")


def _total(counts: dict[str, int]) -> str:
    return f"{sum(counts.values()):,}: {_counts(counts)}" if counts else ""


def _coverage_facts(coverage: Coverage, records: int) -> dict[str, str]:
    truncated = (
        f"{share(coverage.truncated_records, coverage.records)} of records, "
        f"{share(coverage.truncated_tokens, coverage.tokens)} of tokens"
    )
    unknown = f"{share(coverage.unknown_tokens, coverage.tokens)} of tokens"
    if coverage.spans:
        truncated += f", {share(coverage.truncated_spans, coverage.spans)} of entities"
        unknown += f", in {share(coverage.spans_with_unknown, coverage.spans)} of entities"
    sample = f" (in a sample of {coverage.records:,} records)" if coverage.records < records else ""
    return {"Tokens": f"{coverage.tokens:,}{sample}", "Truncated": truncated, "[UNK]": unknown}


def _marked_up(record: Record) -> Text:
    """Spans as [text](TYPE), which survives a terminal without colour."""
    line = Text.assemble(terminal.plain("" if record.label is None else f"{record.label}: ", "bold"))
    position = 0

    def shown(start: int, end: int) -> str:
        return record.text[start:end].replace(PAIR_SEPARATOR, PAIR_DIVIDER)

    for start, end, kind in outermost(record.entities + record.sensitive):
        if end > _EXAMPLE_CHARACTERS:
            break
        line.append(terminal.plain(shown(position, start)))
        line.append(terminal.plain(f"[{shown(start, end)}]({kind})", "cyan"))
        position = end
    ellipsis = "..." if len(record.text) > _EXAMPLE_CHARACTERS else ""
    return line.append(terminal.plain(shown(position, _EXAMPLE_CHARACTERS) + ellipsis))
