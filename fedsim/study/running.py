"""`fedsim study`: each setting is trained once for all its attacks, and what is finished stays finished."""

import contextlib
from pathlib import Path
from typing import Any

from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError
from fedsim.base.plugins import find
from fedsim.config.validation import validate
from fedsim.planning.run import RunPlan
from fedsim.study.cost import describe_cost
from fedsim.study.grid import Cell, cells_of
from fedsim.study.loading import LoadedStudy
from fedsim.study.output import write_study
from fedsim.study.runs import Runs, check_folder, opened, plan_cell
from fedsim.study.summary import summarise


def run_study(loaded: LoadedStudy, out: Path | None, resume: bool = False, dry_run: bool = False) -> None:
    resumed = check_folder(loaded, out, resume)
    terminal.say(f"{loaded.study.title}, at the scale {loaded.scale}", "bold")
    experiment = _experiment(loaded)
    terminal.say(experiment.cost() if experiment else _check(loaded, out or Path()))
    if dry_run:
        return
    with opened(loaded, out, resumed) as (folder, runtime):
        if experiment:
            write_study(folder, loaded, experiment.run(folder.path / "state"), [], None)
            return
        progress = _Grid(loaded, folder, runtime)
        try:
            progress.run_all()
        except BaseException as error:
            with contextlib.suppress(OSError):
                progress.write(str(error) or "It was interrupted.", show=False)
            raise
        progress.write("\n".join(progress.failures) or None, show=True)
    if progress.failures:
        raise RunError(
            "\n".join([*progress.failures, "The tables hold the rest. --resume tries these again."])
        )


def _experiment(loaded: LoadedStudy) -> Any:
    if not loaded.study.experiment:
        return None
    if loaded.overrides or loaded.study.defenses:
        raise InputError(
            "This study runs no federation, so it takes no config keys or defenses. Set `settings`."
        )
    return validate(find("study", loaded.study.experiment, object), loaded.study.settings, "settings")


def _check(loaded: LoadedStudy, out: Path) -> str:
    """Plans every setting, so that a fault in the last does not wait for the first."""
    study = loaded.study
    runs: list[tuple[RunPlan, int]] = []
    for cell in (cell for point in cells_of(loaded) for cell in point):
        swept = bool(study.sweep and cell.open_strength())
        try:
            plan = plan_cell(loaded, cell.at(0.5) if swept else cell, out)
            if study.keep_utility and not any(client.data.splits.dev for client in plan.clients):
                raise InputError("keep_utility needs dev records to search on. Change `split`.")
        except InputError as error:
            raise InputError(f"{cell.title}: {error}" if cell.title else str(error)) from error
        runs.append((plan, len(study.seeds) * (study.sweep if swept else 1)))
    return describe_cost(runs, study.keep_captures)


class _Grid(Runs):
    def run_all(self) -> None:
        study = self.loaded.study
        for undefended, *defended in cells_of(self.loaded):
            full = self.run(undefended).dev_utility
            for cell in defended:
                if not (study.sweep and cell.open_strength()):
                    self.run(cell)
                elif study.keep_utility:
                    self._search(cell, study.keep_utility * (full or 0))
                else:
                    for step in range(study.sweep):
                        self.run(cell.at(step / (study.sweep - 1) if study.sweep > 1 else 0.5))

    def write(self, error: str | None, show: bool) -> None:
        write_study(
            self.folder, self.loaded, summarise(self.loaded.study, self.finished), self.finished, error, show
        )

    def _search(self, cell: Cell, wanted: float) -> None:
        """Bisection on the dev split, so that the test split's figure is not tuned on."""
        low, high, best = 0.0, 1.0, None
        for _ in range(self.loaded.study.sweep):
            tried = self.run(cell.at(middle := (low + high) / 2))
            if wanted and (tried.dev_utility or 0) >= wanted:
                low, best = middle, tried
            else:
                high = middle
        if best:
            best.chosen = True
