"""The files that a study leaves."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from pydantic import BaseModel
from rich.table import Table

from fedsim.base import terminal
from fedsim.base.files import atomically, write_text
from fedsim.report.page import write_report
from fedsim.report.plots import draw
from fedsim.store.folder import RunFolder
from fedsim.store.results import Results, StudySummary
from fedsim.store.results import Table as StoredTable
from fedsim.study.lines import Finished
from fedsim.study.loading import LoadedStudy
from fedsim.study.summary import Summary
from fedsim.study.tables import as_csv, as_latex, as_markdown
from fedsim.workflow.results import versions

Entry = TypeVar("Entry", bound=BaseModel)


def write_study(
    folder: RunFolder,
    loaded: LoadedStudy,
    summary: Summary,
    finished: Sequence[Finished],
    error: str | None,
    show: bool = True,
) -> None:
    table = summary.headings, summary.rows, summary.caption
    write_text(folder.path / "table.csv", as_csv(summary.figures))
    write_text(folder.path / "table.md", as_markdown(*table))
    write_text(folder.path / "table.tex", as_latex(*table))
    for plot in summary.plots:
        name = re.sub(r"[^\w-]+", "-", plot.name)
        for kind in ("pdf", "svg"):
            with atomically(folder.path / "plots" / f"{name}.{kind}") as file:
                file.write_bytes(draw(plot, kind))
    results = _results(loaded, summary, finished, error)
    results.save(folder.results)
    write_report(folder.report, results)
    if show:
        shown = Table(padding=(0, 1, 0, 0), box=None)
        for heading in summary.headings:
            shown.add_column(terminal.plain(heading), overflow="fold")
        for row in summary.rows:
            shown.add_row(*map(terminal.plain, row))
        terminal.out.print(shown)
        for line in (
            summary.caption,
            *summary.answer.splitlines(),
            f"Tables and plots: {folder.path}",
            f"Report: {folder.report}",
        ):
            terminal.out.print(terminal.plain(line), soft_wrap=True)


def _results(
    loaded: LoadedStudy, summary: Summary, finished: Sequence[Finished], error: str | None
) -> Results:
    study = loaded.study
    runs = [(each.cell.title or "all", results) for each in finished for results in each.results]

    def gathered(part: Callable[[Results], Sequence[Entry]]) -> list[Entry]:
        return [
            entry.model_copy(update={"setting": title}) for title, results in runs for entry in part(results)
        ]

    return Results(
        status="failed" if error else "complete",
        error=error,
        date=min((results.date for _, results in runs if results.date), default=None),
        versions=versions(),
        study=StudySummary(
            **study.model_dump(include={"title", "question", "reductions"}),
            scale=loaded.scale,
            command=loaded.command,
            definition=loaded.definition,
            answer=summary.answer,
            table=StoredTable(headings=summary.headings, rows=summary.rows, caption=summary.caption),
            figures=summary.figures,
            plots=summary.plots,
        ),
        config={"clients": {name: {} for _, results in runs for name in results.config["clients"]}},
        private_seed_fixed=True,
        warnings=list(dict.fromkeys(warning for _, results in runs for warning in results.warnings)),
        clients=gathered(lambda results: results.clients),
        verdicts=gathered(lambda results: results.verdicts),
        attacks=gathered(lambda results: results.attacks),
        controls=gathered(lambda results: results.controls),
    )
