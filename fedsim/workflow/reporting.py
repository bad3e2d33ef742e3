"""`fedsim report`."""

from pathlib import Path

from fedsim.base import terminal
from fedsim.base.errors import InputError
from fedsim.base.files import read_json, write_json
from fedsim.report.page import write_report
from fedsim.store.folder import RunFolder
from fedsim.store.lock import locked


def report_on(path: Path, redact: bool) -> None:
    folder = RunFolder(path)
    if not folder.results.exists() and not folder.reconstructions.exists():
        raise InputError(f"{path} holds no results. Give the folder of a run or a study, or attack it first.")
    with locked(path):
        results = read_json(folder.results) if folder.results.exists() else {}
        if "study" not in results and ("verdicts" not in results or _is_stale(folder)):
            # Imported only here, since it brings torch and takes longer than a report.
            from fedsim.workflow.results import update_results

            results = update_results(folder)
        if redact:
            from fedsim.report.redaction import redacted

            folder, results = RunFolder(path / "redacted"), redacted(results)
            write_json(folder.results, results, indent=1)
        write_report(folder.report, results)
    terminal.say(f"Report: {folder.report}")


def _is_stale(folder: RunFolder) -> bool:
    written = folder.results.stat().st_mtime_ns
    sources = (
        folder.path / "truth",
        folder.path / "bounds",
        folder.reconstructions,
        folder.control.reconstructions,
    )
    # A copy may keep a file's old time of change, but not that of its inode.
    return any(file.stat().st_ctime_ns >= written for source in sources for file in source.rglob("*"))
