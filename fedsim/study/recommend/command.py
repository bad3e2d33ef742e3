"""From a user's config to a study, and from its search to recommended.yaml."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError
from fedsim.base.files import write_text
from fedsim.config.overrides import assign
from fedsim.config.schema import DEFAULT_ATTACKS, Config
from fedsim.config.yaml_text import dump_yaml
from fedsim.planning.gate import why_it_never_passes
from fedsim.planning.origin import config_as_data
from fedsim.planning.run import RunPlan
from fedsim.study.cost import describe_cost
from fedsim.study.loading import LoadedStudy
from fedsim.study.output import write_study
from fedsim.study.rates import MOST_RATES, own_lr
from fedsim.study.recommend.ladder import Rung, ladder_for
from fedsim.study.recommend.search import Overrides, Search, Trial, as_configured, cell_of
from fedsim.study.recommend.table import summarise
from fedsim.study.runs import Runs, check_folder, opened, plan_cell
from fedsim.study.schema import Study

_SETTLING_RECORDS = 100


def recommend(config: Config, command: str, out: Path | None, resume: bool, dry_run: bool) -> None:
    loaded = _as_study(config, command)
    resumed = check_folder(loaded, out, resume)
    first = plan_cell(loaded, as_configured(config), out or Path())
    shortcut = _shortcut(first)
    rungs, skipped = _check(config, loaded, first, shortcut, out or Path())
    if dry_run:
        return
    with opened(loaded, out, resumed) as (folder, runtime):
        runs, file = Runs(loaded, folder, runtime), folder.path / "recommended.yaml"
        search = Search(config, rungs, runs, shortcut)

        def write(error: str | None, show: bool) -> None:
            summary = summarise(list(search.trials.values()), search.recommended, skipped)
            audited = [each for each in runs.finished if any(results.attacks for results in each.results)]
            write_study(folder, loaded, summary, audited, error, show)

        file.unlink(missing_ok=True)
        try:
            search.run()
        except BaseException as error:
            with contextlib.suppress(OSError):
                write(str(error) or "It was interrupted.", show=False)
            raise
        write("\n".join(runs.failures) or None, show=True)
        if search.recommended:
            write_text(file, dump_yaml(_recommended(config, search.recommended)))
            terminal.out.print(terminal.plain(f"To run it: fedsim run {file}"), soft_wrap=True)
    if runs.failures:
        raise RunError("\n".join([*runs.failures, "The table holds the rest. --resume tries these again."]))


def _undefended(config: Config) -> dict[str, Any]:
    settings = config_as_data(config)
    for client in settings["clients"].values():
        client.pop("defenses", None)
    return {**settings, "defenses": [], "server": {**settings["server"], "central_dp": None}}


def _as_study(config: Config, command: str) -> LoadedStudy:
    settings, test = _undefended(config), DEFAULT_ATTACKS[-1]["name"]
    # Every setting needs the test of membership, which the plot goes by. No real budget is spent.
    attacks = [*(entry for entry in settings["attacks"] if entry["name"] != test), {"name": test}]
    study = Study(
        title="Which defense to choose",
        question="Which is the most accurate setting of this job in which the attacks find no leak?",
        reductions="Each setting is trained and audited once, and the best once more on a fresh seed.",
        config={**settings, "attacks": attacks, "control": True, "baseline": False, "privacy_ledger": None},
        seeds=(config.seed,),
        keep_captures=False,
    )
    own = [
        [each.model_dump(mode="json") for each in stack or ()]
        for stack in (config.defenses, *(client.defenses for client in config.clients.values()))
    ]
    return LoadedStudy(
        study.model_copy(update={"settings": {"defenses": own}}), "the job's own", Path.cwd(), [], command
    )


def _shortcut(plan: RunPlan) -> Overrides:
    """Where the test of membership settles an update alone, the search for text would only take time."""
    trainings = [client.defended for client in plan.clients]
    if any(each.steps == 1 or each.steps * each.batch_size < _SETTLING_RECORDS for each in trainings):
        return []
    return [
        ("attacks", [each.entry.model_dump(mode="json") for each in plan.attacks if not each.attack.decisive])
    ]


def _check(
    config: Config, loaded: LoadedStudy, first: RunPlan, shortcut: Overrides, out: Path
) -> tuple[Sequence[Rung], list[str]]:
    """Says what the search may cost. Returns the rungs that the job can run, and why not the others."""
    if not all(client.data.splits.dev for client in first.clients):
        raise InputError(
            "recommend needs dev records on each client, to choose by. Give `split` a dev share."
        )
    rungs, skipped = [], []
    costs: list[tuple[RunPlan, int]] = [(first, 2)]
    for rung in ladder_for(config):
        cell = cell_of(config, rung, (rung.settings - 1) // 2, own_lr(config))
        try:
            plan = plan_cell(loaded, replace(cell, overrides=[*cell.overrides, *shortcut]), out)
            if reason := next(why_it_never_passes(plan), None):
                raise InputError(f"it could never get `no leak found`, since {reason}")
            costs += [
                (plan, rung.settings.bit_length()),
                (plan_cell(loaded, cell.unaudited(), out), MOST_RATES),
            ]
            rungs.append(rung)
        except InputError as error:
            terminal.warn(f"{rung.name} is left out: {error}")
            skipped.append(f"{rung.name} was left out, as it cannot be tested on this job.")
    terminal.say(f"Trying the job as configured, and: {', '.join(rung.name for rung in rungs)}", "bold")
    terminal.say(f"At most about {describe_cost(costs, keep_captures=False)}")
    return rungs, skipped


def _recommended(config: Config, trial: Trial) -> dict[str, Any]:
    settings = _undefended(config)
    for key, value in trial.cell.overrides:
        assign(settings, key, value)
    return {
        **settings,
        # Never the search's own, nor one that an experiment's config brought along.
        "private_seed": "random",
        "control": True,
        "defenses": [entry.model_dump(mode="json") for entry in trial.cell.defenses],
    }
