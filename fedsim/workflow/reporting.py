"""`fedsim report`."""

from pathlib import Path

from fedsim.base import terminal
from fedsim.base.errors import InputError
from fedsim.base.files import FORMAT, read_with_format
from fedsim.report.page import write_report
from fedsim.store.folder import RunFolder
from fedsim.store.lock import locked
from fedsim.store.results import Results


def report_on(path: Path, redact: bool) -> None:
    folder = RunFolder(path)
    if not folder.results.exists() and not folder.reconstructions.exists():
        raise InputError(f"{path} holds no results. Give the folder of a run or a study, or attack it first.")
    with locked(path):
        results = Results.load(folder.results) if folder.results.exists() else None
        if not results or not (results.study or results.is_redacted or _is_current(results, folder)):
            # Imported only here, since it brings torch and takes longer than a report.
            from fedsim.workflow.results import update_results

            results = update_results(folder)
        if redact:
            folder, results = RunFolder(path / "redacted"), results.without_private_text()
            results.save(folder.results)
        write_report(folder.report, results)
    terminal.say(f"Report: {folder.report}")


def _is_current(results: Results, folder: RunFolder) -> bool:
    if not folder.reconstructions.exists():
        return True
    # An earlier format was judged by weaker rules.
    if not results.verdicts or read_with_format(folder.results)[0] < FORMAT:
        return False
    written = folder.results.stat().st_mtime_ns
    sources = (
        folder.path / "truth",
        folder.path / "bounds",
        folder.reconstructions,
        folder.control.reconstructions,
    )
    # A copy may keep a file's old time of change, but not that of its inode.
    return not any(file.stat().st_ctime_ns >= written for source in sources for file in source.rglob("*"))
