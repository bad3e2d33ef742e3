"""The tables that close a run."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table

from fedsim.base import terminal
from fedsim.base.terminal import plain
from fedsim.store.folder import RunFolder

Row = dict[str, Any]
_COLUMNS = {
    "rouge1": "ROUGE\n-1",
    "rouge2": "ROUGE\n-2",
    "rougeL": "ROUGE\n-L",
    "nerr": "NERR",
    "token_recovery": "Token\nrec.",
    "token_precision": "Token\nprec.",
    "crosstalk": "Cross\ntalk",
    "exact": "Exact",
}
_MOST_ROUNDING_ERROR = 0.01
_TEXT_SHOWN = 300
_EXAMPLES_SHOWN = 12


def show_results(results: Row, folder: RunFolder) -> None:
    rows, clients = results["attacks"], results.get("clients", [])
    synthetic = {client["name"] for client in clients if client["synthetic"]}
    if rows:
        terminal.out.print(_examples(rows, synthetic))
        terminal.out.print(_scores(rows))
    closing = [
        *_verdict_lines(results["verdicts"] if rows else []),
        f"Results: {folder.results}",
        f"Report: {folder.report}",
    ]
    for line in [*_notes(rows), *_bound_lines(rows), *_federation_lines(results), *closing]:
        terminal.out.print(plain(line), soft_wrap=True)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _title(row: Row) -> str:
    marks = [f"given {' and '.join(row['knowledge'])}"] if row["knowledge"] else []
    marks += [] if row["adaptive"] else ["non-adaptive"]
    marks += ["tampered model: not honest-but-curious"] if row["tampered"] else []
    return "\n".join([f"{row['id']}: {row['client']} r{row['round']}", *marks])


def _scores(rows: Sequence[Row]) -> Table:
    table = Table(
        title="Scores from 0 to 100, each above its (chance level)",
        box=box.SIMPLE_HEAD,
        padding=0,
        show_edge=False,
    )
    table.add_column("Attack", overflow="fold")
    for heading in _COLUMNS.values():
        table.add_column(heading, justify="right", no_wrap=True, min_width=6)
    for row in rows:
        if not row["scored"]:
            state = "not scored" if row["status"] == "ok" else row["status"]
            table.add_row(plain(f"{_title(row)}\n{state}"), *["-"] * len(_COLUMNS))
            continue
        cells = [
            "-" if row[name] is None else f"{_number(row[name])}\n({_number(row['chance'][name])})"
            for name in _COLUMNS
        ]
        table.add_row(plain(_title(row)), *map(plain, cells))
    return table


def _examples(rows: Sequence[Row], synthetic: set[str]) -> Table:
    def shortened(text: str) -> str:
        return text if len(text) <= _TEXT_SHOWN else text[:_TEXT_SHOWN] + " ..."

    table = Table(title="The first record of each batch", show_lines=True)
    for heading, ratio in (("Attack", 1), ("True", 2), ("Recovered", 2)):
        table.add_column(heading, overflow="fold", ratio=ratio)
    table.expand = True
    for row in [row for row in rows if row["texts"]][-_EXAMPLES_SHOWN:]:
        first: Row = row["records"][0] if row["records"] else {"truth": "(no truth)", "recovered": ""}
        title = _title(row) + ("\nsynthetic text" if row["client"] in synthetic else "")
        # A token set belongs to the whole batch, so it is paired with no record.
        recovered = first["recovered"] if row["rougeL"] is not None else row["texts"][0]
        title += _sureness(row, first.get("index", 0))
        table.add_row(plain(title), plain(shortened(first["truth"])), plain(shortened(recovered)))
    return table


def _sureness(row: Row, index: int | None) -> str:
    if index is None:
        return ""
    if row["certified"] and row["certified"][index]:
        return "\ncertified"
    return f"\nconfidence {row['confidence'][index]:.2f}" if row["confidence"] else ""


def _notes(rows: Sequence[Row]) -> list[str]:
    clients_by_note: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        notes = [*row["notes"], *([f"{row['status']}: {row['reason']}"] if row["reason"] else [])]
        if row["status"] == "ok" and row["not_allowed_for"]:
            notes.append(f"Non-adaptive: it did not allow for {', '.join(row['not_allowed_for'])}.")
        for note in notes:
            clients_by_note.setdefault((row["id"], note), []).append(row["client"])
    lines = [
        f"{attack} ({', '.join(dict.fromkeys(clients))}): {note}"
        for (attack, note), clients in clients_by_note.items()
    ]
    ranges = {row["attack"]: row["works_when"] for row in rows}
    lines += [f"Where {attack} is known to work: {conditions}" for attack, conditions in ranges.items()]
    return [*lines, "A low score shows that this attack failed, not that the text is safe."] if rows else []


def _bound_lines(rows: Sequence[Row]) -> list[str]:
    lines = []
    for row in (row for row in rows if row["bound"] and row["embedding_error"] is not None):
        bound = row["bound"]
        if bound["status"] != "ok":
            beside = f"no bound, because {bound['reason']}"
        else:
            assumed = f", assuming noise of {bound['assumed_noise']:g}" if bound["assumed_noise"] else ""
            beside = (
                f"lower bound {bound['trace_bound']:.3g} unbiased and {bound['bayes_bound']:.3g}"
                f" Bayesian{assumed}"
            )
        lines.append(
            f"{row['id']} ({row['client']} r{row['round']}): embedding error {row['embedding_error']:.3g};"
            f" {beside}"
        )
    return lines and [*lines, "A bound is a sensitivity score for vectors. It guarantees nothing for text."]


def _verdict_lines(verdicts: Sequence[Row]) -> list[str]:
    clients_by_line: dict[str, list[str]] = {}
    for each in verdicts:
        remedy = [f"Try: {' '.join(each['try'])}"] if each["try"] else []
        clients_by_line.setdefault(" ".join([f"{each['verdict']}.", *each["reasons"], *remedy]), []).append(
            each["client"]
        )
    return [f"Verdict for {', '.join(clients)}: {line}" for line, clients in clients_by_line.items()]


def _federation_lines(results: Row) -> list[str]:
    utility, lines = results["utility"], []
    if utility["value"] is not None or utility.get("dev") is not None:
        lines.append(
            f"Utility ({utility['metric']}): dev {_number(utility['dev'])}, test {_number(utility['test'])}"
        )
    if results.get("baseline"):
        lines.append(f"Without the defenses: test {_number(results['baseline']['test'])}")
    worst = max((entry.get("rounding_error", 0) for entry in results.get("rounds", [])), default=0)
    if worst > _MOST_ROUNDING_ERROR:
        lines.append(
            f"Warning: secure aggregation's rounding changed a mean by {worst:.1%}, which hinders both"
            " training and attacks. Lower its clipping_range."
        )
    spent = {client["name"]: client["privacy"] for client in results.get("clients", []) if client["privacy"]}
    for name, privacy in spent.items():
        epsilon = "unbounded" if privacy["epsilon"] is None else f"{privacy['epsilon']:.3g}"
        lines.append(f"Privacy spent by {name}: epsilon {epsilon} at delta {privacy['delta']:g}")
    if spent and results["private_seed_fixed"]:
        lines.append(
            "Epsilon holds only while private_seed is secret. Outside experiments, set it to `random`."
        )
    return lines
