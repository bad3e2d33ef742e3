"""`fedsim bench`: the gradient-matching engine against plain double backward, in one run and alternating."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from rich.table import Table

from experiments.bench.measurements import Figure, measure
from experiments.bench.workload import Settings, Workload
from fedsim.base import terminal
from fedsim.base.errors import InputError
from fedsim.base.files import write_json
from fedsim.base.terminal import plain
from fedsim.config.validation import validate
from fedsim.workflow.results import versions


def main(overrides: dict[str, Any], out: Path | None) -> None:
    settings = validate(Settings, overrides)
    if out and out.exists():
        raise InputError(f"{out} exists already. Choose another file.")
    figures: list[Figure] = []
    with tempfile.TemporaryDirectory(prefix="fedsim-bench-") as scratch:
        workload = Workload(settings, Path(scratch))
        for figure in measure(workload):
            terminal.say(f"{figure.work}: {figure.ratio:.1f}x")
            figures.append(figure)
    on_gpu = workload.device.type == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    table = Table("Work", "Baseline", "Engine", "Ratio", "", title=plain(f"{settings.model} on {hardware}"))
    for figure in figures:
        sides = [f"{value:.3g} {figure.unit}" for value in (figure.baseline, figure.engine)]
        table.add_row(figure.work, *sides, f"{figure.ratio:.1f}x", figure.remark)
    terminal.out.print(table)
    if out:
        rows = [{**figure._asdict(), "ratio": figure.ratio} for figure in figures]
        write_json(
            out,
            {
                "settings": settings.model_dump(),
                "hardware": hardware,
                "versions": versions(),
                "figures": rows,
            },
            1,
        )
