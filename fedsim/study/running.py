"""`fedsim study`: each setting is trained once for all its attacks."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, cast

from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError
from fedsim.base.plugins import find
from fedsim.config.validation import validate
from fedsim.planning.run import RunPlan
from fedsim.study.cost import describe_cost
from fedsim.study.grid import Cell, cells_of
from fedsim.study.lines import Finished
from fedsim.study.loading import LoadedStudy
from fedsim.study.output import write_study
from fedsim.study.rates import MOST_RATES, best_rate, lr_key, own_lr
from fedsim.study.runs import Runs, check_folder, opened, plan_cell
from fedsim.study.schema import Study
from fedsim.study.summary import Summary, summarise

Summariser = Callable[[Study, Sequence[Finished]], Summary]


class Experiment(Protocol):
    """A study that runs no federation."""

    def cost(self) -> str: ...

    def run(self, state: Path) -> Summary: ...


def run_study(
    loaded: LoadedStudy,
    out: Path | None,
    resume: bool = False,
    dry_run: bool = False,
    summariser: Summariser = summarise,
) -> None:
    resumed = check_folder(loaded, out, resume)
    terminal.say(f"{loaded.study.title}, at the scale {loaded.scale}", "bold")
    experiment = _experiment(loaded)
    planned = [] if experiment else _check(loaded, out or Path())
    terminal.say(experiment.cost() if experiment else describe_cost(planned, loaded.study.keep_captures))
    if dry_run:
        return
    with opened(loaded, out, resumed) as (folder, runtime):
        if experiment:
            write_study(folder, loaded, experiment.run(folder.path / "state"), [], None)
            return
        progress = _Grid(loaded, folder, runtime, sum(times for _, times in planned))
        try:
            progress.run_all()
        except BaseException as error:
            with contextlib.suppress(OSError):
                progress.write(summariser, str(error) or "It was interrupted.", show=False)
            raise
        progress.write(summariser, "\n".join(progress.failures) or None, show=True)
    if progress.failures:
        raise RunError(
            "\n".join([*progress.failures, "The tables hold the rest. --resume tries these again."])
        )


def _experiment(loaded: LoadedStudy) -> Experiment | None:
    if not loaded.study.experiment:
        return None
    if loaded.overrides or loaded.study.defenses:
        raise InputError(
            "This study runs no federation, so it takes no config keys or defenses. Set `settings`."
        )
    options = validate(find("study", loaded.study.experiment, object), loaded.study.settings, "settings")
    return cast(Experiment, options)


def _check(loaded: LoadedStudy, out: Path) -> list[tuple[RunPlan, int]]:
    """Each plan and how often it is run. Bad input is refused before any training."""
    study = loaded.study
    runs: list[tuple[RunPlan, int]] = []
    for cell in (cell for point in cells_of(loaded) for cell in point):
        swept = bool(study.sweep and cell.open_strength())
        middle, strengths = (cell.at(0.5), study.sweep) if swept else (cell, 1)
        trainings = MOST_RATES * study.tune_lr
        if swept and study.keep_utility and not study.attack_search:
            trainings, strengths = trainings + strengths, 1
        try:
            plan = plan_cell(loaded, middle, out)
            if (study.keep_utility or study.tune_lr) and not any(
                each.data.splits.dev for each in plan.clients
            ):
                key = "keep_utility" if study.keep_utility else "tune_lr"
                raise InputError(f"{key} needs dev records to search on. Change `split`.")
            if study.tune_lr and plan.config.server.lr == 0:
                raise InputError("tune_lr would train the model that `server.lr: 0` keeps fixed.")
            runs += [(plan_cell(loaded, middle.unaudited(), out), trainings)] if trainings else []
        except InputError as error:
            raise InputError(f"{cell.title}: {error}" if cell.title else str(error)) from error
        runs.append((plan, len(study.seeds) * strengths))
    return runs


class _Grid(Runs):
    """Searches go by the dev split, so that the test split's figures are not tuned on."""

    def run_all(self) -> None:
        study = self.loaded.study
        for undefended, *defended in cells_of(self.loaded):
            full = self.run(self._tuned(undefended))
            for cell in map(self._tuned, defended):
                if not (study.sweep and cell.open_strength()):
                    self.run(cell)
                elif study.keep_utility:
                    self._search(cell, full, study.keep_utility)
                else:
                    for step in range(study.sweep):
                        self.run(cell.at(step / (study.sweep - 1) if study.sweep > 1 else 0.5))

    def write(self, summariser: Summariser, error: str | None, show: bool) -> None:
        audited = [each for each in self.finished if each.cell.audited]
        write_study(self.folder, self.loaded, summariser(self.loaded.study, audited), audited, error, show)

    def _trained(self, cell: Cell) -> Finished:
        return self.run(cell.unaudited(), self.loaded.study.seeds[:1])

    def _tuned(self, cell: Cell) -> Cell:
        study = self.loaded.study
        if not study.tune_lr:
            return cell
        config = cell.config(self.loaded, study.seeds[0])

        def utility_at(lr: float) -> float | None:
            tried = cell.at_rate(lr_key(config), lr)
            return self._trained(tried.at(0.5) if study.sweep and cell.open_strength() else tried).dev_utility

        return cell.at_rate(lr_key(config), best_rate(own_lr(config), utility_at))

    def _search(self, cell: Cell, full: Finished, share: float) -> None:
        """Bisection. Where no strength keeps the utility, the table gets the weakest that was tried."""
        study, low, high = self.loaded.study, 0.0, 1.0

        def keeps(tried: Finished) -> bool:
            same_seeds = replace(full, results=full.results[: len(tried.results)])
            return (tried.dev_utility or 0) >= share * (same_seeds.dev_utility or 0) > 0

        for _ in range(study.sweep):
            middle = (low + high) / 2
            if keeps((self.run if study.attack_search else self._trained)(cell.at(middle))):
                low = middle
            else:
                high = middle
        chosen = self.run(cell.at(low or high))
        chosen.chosen, chosen.falls_short = keeps(chosen), not keeps(chosen)
