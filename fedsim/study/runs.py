"""A study's folder and the runs in it. A finished run is never repeated."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError
from fedsim.base.files import read_json, write_json
from fedsim.display.progress import time_left
from fedsim.models.hub import hub_access
from fedsim.planning.launch import Launch
from fedsim.planning.needs import check_fit
from fedsim.planning.origin import binding_keys, require_same_sources
from fedsim.planning.run import RunPlan, plan_run
from fedsim.runtime.launch import Runtime
from fedsim.store.folder import RunFolder, refuse_existing
from fedsim.store.lock import locked
from fedsim.store.results import Results
from fedsim.study.grid import Cell
from fedsim.study.lines import Finished
from fedsim.study.loading import LoadedStudy
from fedsim.workflow.clock import Clock, Step
from fedsim.workflow.job import Job
from fedsim.workflow.results import update_results


def check_folder(loaded: LoadedStudy, out: Path | None, resume: bool) -> bool:
    """Whether `out` holds this study, to be resumed."""
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the study to continue.")
    resumed = bool(resume and out and _record(RunFolder(out)).exists())
    if out and resumed:
        _require_same(RunFolder(out), loaded)
    elif out:
        refuse_existing(out)
    return resumed


@contextmanager
def opened(loaded: LoadedStudy, out: Path | None, resumed: bool) -> Iterator[tuple[RunFolder, Runtime]]:
    folder = RunFolder(out.absolute()) if out and resumed else RunFolder.create(out)
    with locked(folder.path), Runtime(keep_warm=True) as runtime:
        write_json(_record(folder), {"scale": loaded.scale, "definition": loaded.definition})
        yield folder, runtime


def _record(folder: RunFolder) -> Path:
    return folder.path / "state" / "study.json"


def _require_same(folder: RunFolder, loaded: LoadedStudy) -> None:
    """Settings may be added or shown in another way, as long as no finished run's config changes."""
    stored, given = read_json(_record(folder))["definition"], loaded.definition
    changed = [
        key for key in ("config", "overrides") if binding_keys(stored[key]) != binding_keys(given[key])
    ]
    changed += [key for key in ("experiment", "settings") if stored[key] != given[key]]
    for axis, points in given["axes"].items():
        earlier = stored["axes"].get(axis, {})
        changed += [
            f"axes.{axis}.{label}" for label in points if earlier.get(label, points[label]) != points[label]
        ]
    if changed:
        raise InputError(
            f"The study in {folder.path} was started with another {', '.join(changed)}. Choose another --out."
        )


def plan_cell(loaded: LoadedStudy, cell: Cell, out: Path) -> RunPlan:
    config = cell.config(loaded, loaded.study.seeds[0])
    with hub_access(config.offline):
        plan = plan_run(config, Launch())
    check_fit(plan.server, plan.footprint, config, Launch().backend, out)
    return plan


class Runs:
    def __init__(self, loaded: LoadedStudy, folder: RunFolder, runtime: Runtime, expected: int = 0) -> None:
        """`expected` is how many runs there will be, for the estimate."""
        self.loaded, self.folder, self.runtime = loaded, folder, runtime
        self._clock = Clock()
        self._clock.begin([Step("run")] * expected)
        self.finished: list[Finished] = []
        self.failures: list[str] = []

    def run(self, cell: Cell, seeds: Sequence[int] = ()) -> Finished:
        """With the study's seeds, unless others are given."""
        if earlier := next((each for each in self.finished if each.cell.labels == cell.labels), None):
            return earlier
        self.finished.append(finished := Finished(cell, []))
        for seed in seeds or self.loaded.study.seeds:
            finished.results.append(self._results(cell, seed))
        return finished

    def _results(self, cell: Cell, seed: int) -> Results:
        run, config = (
            RunFolder(self.folder.path / "runs" / cell.folder_name(seed)),
            cell.config(self.loaded, seed),
        )
        require_same_sources(run, config)
        if is_due := not run.results.exists() or Results.load(run.results).status != "complete":
            left = time_left(self._clock.left(), "in the study")
            terminal.say(f"{cell.title or 'The run'}, seed {seed} {left}".rstrip(), "bold")
            try:
                Job(config, self.runtime, quiet=True).run(run.path, resume=True)
            except RunError as error:
                self.failures.append(f"{cell.title}, seed {seed}: {error}")
                terminal.warn(self.failures[-1])
        self._clock.step_done(measured=is_due)
        # It is scored again only if an earlier release wrote it.
        results = update_results(run)
        if results.status == "complete" and not self.loaded.study.keep_captures:
            for trained in (run, RunFolder(run.path / "baseline")):
                shutil.rmtree(trained.model, ignore_errors=True)
            for file in run.path.rglob("*.safetensors"):
                file.unlink()
        return results
