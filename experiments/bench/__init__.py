"""`fedsim bench`: how fast the gradient-matching engine is, and whether everything runs on a device."""

import tempfile
from pathlib import Path

import torch
from rich import box
from rich.table import Table

from experiments.bench.check import Check
from experiments.bench.measurements import measure
from experiments.bench.workload import Settings, Workload
from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError
from fedsim.base.files import write_json
from fedsim.base.tensors import choose_device
from fedsim.base.terminal import plain
from fedsim.config.validation import validate
from fedsim.workflow.results import versions

_WIDTH = 108
Rows = list[dict[str, object]]


def main(overrides: dict[str, object], out: Path | None, check: bool = False) -> None:
    settings = validate(Settings, overrides)
    if out and out.exists():
        raise InputError(f"{out} exists already. Choose another file.")
    if check and (others := sorted(overrides.keys() - {"device"})):
        raise InputError(
            f"--check has its own small model, and takes only `device`. Leave out `{others[0]}`."
        )
    on_gpu = choose_device(settings.device).type == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    with tempfile.TemporaryDirectory(prefix="fedsim-bench-") as scratch:
        rows = (_check if check else _time)(settings, Path(scratch), hardware)
    if out:
        used = settings.model_dump(include={"device"} if check else None)
        found = {"checks" if check else "figures": rows}
        write_json(out, {"settings": used, "hardware": hardware, "versions": versions(), **found}, 1)
    if failed := [row["work"] for row in rows if row.get("failed")]:
        raise RunError(f"{len(failed)} of {len(rows)} checks failed, starting with: {failed[0]}.")


def _time(settings: Settings, scratch: Path, hardware: str) -> Rows:
    title, rows = plain(f"{settings.model} on {hardware}"), []
    table = Table("Work", "Baseline", "Engine", "Ratio", "", title=title)
    for figure in measure(Workload(settings, scratch)):
        terminal.say(f"{figure.work}: {figure.ratio:.1f}x")
        sides = [f"{value:.3g} {figure.unit}" for value in (figure.baseline, figure.engine)]
        table.add_row(figure.work, *sides, f"{figure.ratio:.1f}x", figure.remark)
        rows.append({**figure._asdict(), "ratio": figure.ratio})
    terminal.out.print(table)
    return rows


def _check(settings: Settings, scratch: Path, hardware: str) -> Rows:
    table, rows = (
        Table(
            "Work", "Compared", "Difference", "Tolerance", "Seconds", "Result", box=box.MARKDOWN, width=_WIDTH
        ),
        [],
    )
    for row in Check(settings.device, scratch).rows():
        result = "FAILED" if row.failed else "ok"
        terminal.say(f"{row.work}: {result}")
        figures = (
            [""] * 3
            if row.difference is None
            else [f"{row.difference:.1e}", f"{row.tolerance:g}", f"{row.seconds:.1f}"]
        )
        table.add_row(row.work, row.measure, *figures, result)
        rows.append({**row._asdict(), "failed": row.failed})
    installed = ", ".join(f"{name} {version or 'absent'}" for name, version in versions().items())
    terminal.out.print(
        plain(f"{hardware} against the CPU. CUDA {torch.version.cuda or 'absent'}, {installed}.")
    )
    # Unwrapped, it is a Markdown table.
    terminal.out.print(table, crop=False)
    for entry in rows:
        if entry["remark"]:
            terminal.out.print(plain(f"{entry['work']}: {entry['remark']}"))
    if choose_device(settings.device).type == "cpu":
        terminal.say("Both sides ran on the CPU, so this shows only that each part runs and repeats itself.")
    return rows
