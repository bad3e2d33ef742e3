"""`fedsim study`: each setting is trained once for all its attacks, and what is finished stays finished."""

import contextlib
import statistics
from pathlib import Path
from typing import Any

from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError
from fedsim.base.files import read_json, write_json
from fedsim.base.plugins import find
from fedsim.config.validation import validate
from fedsim.models.hub import hub_access
from fedsim.planning.launch import Launch
from fedsim.planning.needs import check_fit
from fedsim.planning.origin import require_same_sources
from fedsim.planning.run import RunPlan, plan_run
from fedsim.runtime.launch import Runtime
from fedsim.store.folder import RunFolder, refuse_existing
from fedsim.store.lock import locked
from fedsim.study.cost import describe_cost
from fedsim.study.grid import Cell, cells_of
from fedsim.study.loading import LoadedStudy
from fedsim.study.output import write_study
from fedsim.study.summary import Finished, summarise
from fedsim.workflow.job import Job


def run_study(loaded: LoadedStudy, out: Path | None, resume: bool = False, dry_run: bool = False) -> None:
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the study to continue.")
    resumed = bool(resume and out and _record(RunFolder(out)).exists())
    if out and resumed:
        _require_same(RunFolder(out), loaded)
    elif out:
        refuse_existing(out)
    terminal.say(f"{loaded.study.title}, at the scale {loaded.scale}", "bold")
    experiment = _experiment(loaded)
    terminal.say(experiment.cost() if experiment else _check(loaded, out or Path()))
    if dry_run:
        return
    folder = RunFolder(out.absolute()) if out and resumed else RunFolder.create(out)
    with locked(folder.path), Runtime(keep_warm=True) as runtime:
        write_json(_record(folder), {"scale": loaded.scale, "definition": loaded.definition})
        if experiment:
            write_study(folder, loaded, experiment.run(folder.path / "state"), [], None)
            return
        progress = _Progress(loaded, folder, runtime)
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


def _record(folder: RunFolder) -> Path:
    return folder.path / "state" / "study.json"


def _require_same(folder: RunFolder, loaded: LoadedStudy) -> None:
    """Settings may be added or shown in another way, as long as each finished run stays what it was."""
    stored, given = read_json(_record(folder))["definition"], loaded.definition
    changed = [key for key in ("config", "overrides", "experiment", "settings") if stored[key] != given[key]]
    for axis, points in given["axes"].items():
        earlier = stored["axes"].get(axis, {})
        changed += [
            f"axes.{axis}.{label}" for label in points if earlier.get(label, points[label]) != points[label]
        ]
    if changed:
        raise InputError(
            f"The study in {folder.path} was started with another {', '.join(changed)}. Choose another --out."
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
        config = (cell.at(0.5) if swept else cell).config(loaded, study.seeds[0])
        try:
            with hub_access(config.offline):
                plan = plan_run(config, Launch())
            check_fit(plan.server, plan.footprint, config, Launch().backend, out)
            if study.keep_utility and not any(client.data.splits.dev for client in plan.clients):
                raise InputError("keep_utility needs dev records to search on. Change `split`.")
        except InputError as error:
            raise InputError(f"{cell.title}: {error}" if cell.title else str(error)) from error
        runs.append((plan, len(study.seeds) * (study.sweep if swept else 1)))
    return describe_cost(runs, study.keep_captures)


class _Progress:
    def __init__(self, loaded: LoadedStudy, folder: RunFolder, runtime: Runtime) -> None:
        self.loaded, self.folder, self.runtime = loaded, folder, runtime
        self.finished: list[Finished] = []
        self.failures: list[str] = []

    def run_all(self) -> None:
        study = self.loaded.study
        for undefended, *defended in cells_of(self.loaded):
            full = _dev_utility(self._run(undefended))
            for cell in defended:
                if not (study.sweep and cell.open_strength()):
                    self._run(cell)
                elif study.keep_utility:
                    self._search(cell, study.keep_utility * (full or 0))
                else:
                    for step in range(study.sweep):
                        self._run(cell.at(step / (study.sweep - 1) if study.sweep > 1 else 0.5))

    def write(self, error: str | None, show: bool) -> None:
        write_study(
            self.folder, self.loaded, summarise(self.loaded.study, self.finished), self.finished, error, show
        )

    def _search(self, cell: Cell, wanted: float) -> None:
        """Bisection on the dev split, so that the test split's figure is not tuned on."""
        low, high, best = 0.0, 1.0, None
        for _ in range(self.loaded.study.sweep):
            tried = self._run(cell.at(middle := (low + high) / 2))
            if wanted and (_dev_utility(tried) or 0) >= wanted:
                low, best = middle, tried
            else:
                high = middle
        if best:
            best.chosen = True

    def _run(self, cell: Cell) -> Finished:
        if earlier := next((each for each in self.finished if each.cell.labels == cell.labels), None):
            return earlier
        self.finished.append(finished := Finished(cell, []))
        for seed in self.loaded.study.seeds:
            run = RunFolder(self.folder.path / "runs" / cell.folder_name(seed))
            require_same_sources(run, cell.config(self.loaded, seed))
            if not run.results.exists() or read_json(run.results)["status"] != "complete":
                terminal.say(f"{cell.title or 'The run'}, seed {seed}", "bold")
                try:
                    Job(cell.config(self.loaded, seed), self.runtime, quiet=True).run(run.path, resume=True)
                except RunError as error:
                    self.failures.append(f"{cell.title}, seed {seed}: {error}")
                    terminal.warn(self.failures[-1])
            results = read_json(run.results)
            finished.results.append(results)
            if results["status"] == "complete" and not self.loaded.study.keep_captures:
                for file in run.path.rglob("*.safetensors"):
                    file.unlink()
        return finished


def _dev_utility(finished: Finished) -> float | None:
    values = [results["utility"].get("dev") for results in finished.results]
    return None if None in values else statistics.fmean(values)
