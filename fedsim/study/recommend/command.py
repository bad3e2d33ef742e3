"""From a user's config to a study, and from its choice to recommended.yaml."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError
from fedsim.base.files import write_text
from fedsim.config.overrides import assign
from fedsim.config.schema import DEFAULT_ATTACK_FOR, Config
from fedsim.config.yaml_text import dump_yaml
from fedsim.data.people import count_people
from fedsim.planning.run import RunPlan
from fedsim.study.cost import describe_cost
from fedsim.study.loading import LoadedStudy, undefended
from fedsim.study.output import write_study
from fedsim.study.recommend.candidates import as_configured, shipped_candidates
from fedsim.study.recommend.choice import PLOTTED_LIMITS, AtLimit, Choice, Trial
from fedsim.study.recommend.table import summarise
from fedsim.study.runs import Runs, check_folder, opened, plan_cell
from fedsim.study.schema import Study


def recommend(config: Config, command: str, out: Path | None, resume: bool, dry_run: bool) -> None:
    loaded, own = _as_study(config, command), as_configured(config)
    resumed = check_folder(loaded, out, resume)
    candidates, skipped = _check(config, loaded, plan_cell(loaded, own, out or Path()), out or Path())
    if dry_run:
        return
    with opened(loaded, out, resumed) as (folder, runtime):
        runs, file = Runs(loaded, folder, runtime), folder.path / "recommended.yaml"
        choice = Choice(config.risk_limit)

        def write(error: str | None, show: bool) -> None:
            audited = [each for each in runs.finished if any(results.attacks for results in each.results)]
            write_study(folder, loaded, summarise(choice, skipped), audited, error, show)

        file.unlink(missing_ok=True)
        try:
            choice.make(runs, own, candidates)
        except BaseException as error:
            with contextlib.suppress(OSError):
                write(str(error) or "It was interrupted.", show=False)
            raise
        write("\n".join(runs.failures) or None, show=True)
        if choice.recommended:
            write_text(file, dump_yaml(_recommended(config, choice.recommended)))
            terminal.out.print(terminal.plain(f"To run it: fedsim run {file}"), soft_wrap=True)
    if runs.failures:
        raise RunError("\n".join([*runs.failures, "The table holds the rest. --resume tries these again."]))


def _as_study(config: Config, command: str) -> LoadedStudy:
    settings, test = undefended(config), DEFAULT_ATTACK_FOR["membership"]
    # Every setting needs the test of membership, which measures the risk. No real budget is spent.
    attacks = [*(entry for entry in settings["attacks"] if entry["name"] != test["name"]), test]
    audit = {"attacks": attacks, "observers": ["server"], "control": True}
    study = Study(
        title="Which defense to choose",
        question="Which is the most useful setting of this job that stays within the risk limit?",
        reductions="Each setting is trained and audited once, against the server, which sees most.",
        config={**settings, **audit, "baseline": False, "privacy_ledger": None},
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


def _check(config: Config, loaded: LoadedStudy, own: RunPlan, out: Path) -> tuple[list[AtLimit], list[str]]:
    """Says what it may cost. Returns the candidates that the job can run, and notes on the rest."""
    if not all(client.data.splits.dev for client in own.clients):
        raise InputError(
            "recommend needs dev records on each client, to choose by. Give `split` a dev share."
        )
    people = max(count_people(client.data.splits.train) for client in own.clients)
    candidates: list[AtLimit] = []
    notes, names, costs = [], ["the job as configured"], [(own, 1)]
    for candidate in shipped_candidates():
        at_limit = functools.partial(candidate.cell, config, people)
        cell = at_limit(config.risk_limit)
        try:
            costs.append((plan_cell(loaded, cell, out), 1))
        except InputError as error:
            terminal.warn(f"{cell.labels['defense']} is left out: {error}")
            notes.append(f"{cell.labels['defense']} was left out, as it cannot run on this job.")
        else:
            candidates.append(at_limit)
            names.append(cell.title)
    terminal.say(f"For a risk limit of {config.risk_limit:g}, trying: {'; '.join(names)}", "bold")
    plotted = len(set(PLOTTED_LIMITS) - {config.risk_limit}) if candidates else 0
    terminal.say(describe_cost(costs, keep_captures=False))
    terminal.say(f"The baseline and the plot take {plotted + 1} more without an audit.")
    if config.privacy_ledger:
        notes.append("Earlier runs on your privacy_ledger are not counted here, and will add to the ceiling.")
    return candidates, notes


def _recommended(config: Config, trial: Trial) -> dict[str, Any]:
    settings = undefended(config)
    for key, value in trial.cell.overrides:
        assign(settings, key, value)
    return {
        **settings,
        # Never the trials' own, nor one that an experiment's config brought along.
        "private_seed": "random",
        "control": True,
        "defenses": [entry.model_dump(mode="json") for entry in trial.cell.defenses],
    }
