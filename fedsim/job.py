"""The whole job: train, capture, attack, score."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedsim import terminal
from fedsim.attack.loading import load_attack, tampers
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.pipeline import AttackRun
from fedsim.config.loading import ConfigSource, load_config
from fedsim.config.schema import Config, Device, PluginEntry, Seed
from fedsim.config.yaml_text import dump_yaml
from fedsim.defense.base import Client
from fedsim.defense.stacking import load_stack
from fedsim.display.progress import progress_bars
from fedsim.display.summary import show_plan, show_results
from fedsim.errors import InputError, RunError
from fedsim.options import Options
from fedsim.planning import PlannedAttack, RunPlan, plan_run
from fedsim.plugins import short_name
from fedsim.results import update_results
from fedsim.runtime.launch import Launch, read_progress, run_federation
from fedsim.store.files import FORMAT, write_text
from fedsim.store.folder import RunFolder, refuse_existing
from fedsim.tensors import choose_device
from fedsim.training.evaluation import METRICS


def run(config: ConfigSource = None, out: str | Path | None = None) -> dict[str, Any]:
    """Run the job that a YAML file or a mapping describes, and return what results.json holds.

    Raises InputError before anything starts if the config or the data is at fault, and RunError if the
    federation or an attack fails.
    """
    return run_config(load_config(config), Path(out) if out else None, Launch())


def run_config(config: Config, out: Path | None, launch: Launch) -> dict[str, Any]:
    if out:
        refuse_existing(out)
    plan = plan_run(config, launch)
    folder = RunFolder.create(out)
    write_text(folder.config, f"# fedsim format {FORMAT}\n" + dump_yaml(_config_as_data(config)))
    plan.save(folder)
    show_plan(plan, folder)
    update_results(folder, status="running", **_describe(plan, folder))
    try:
        _train(plan, folder, launch)
        # From here on a run that is killed outright still has its utility on disk.
        update_results(folder, **_describe(plan, folder))
        failures = _attack(folder, plan.attacks, config.seed, config.device, True) if plan.attacks else None
    except BaseException as error:
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        update_results(folder, status=status, error=str(error) or None, **_describe(plan, folder))
        raise
    results = update_results(folder, status="failed" if failures else "complete", error=failures)
    return _finish(results, folder, failures)


class AttackSettings(Options):
    """The keys of `fedsim attack --set` that are not the attack's own."""

    # None: the run's public seed.
    seed: Seed | None = None
    device: Device = "auto"


def attack_stored(
    path: Path, entry: PluginEntry, settings: AttackSettings, load_code: bool
) -> dict[str, Any]:
    folder, attack = RunFolder(path.absolute()), load_attack(entry)
    captures = CaptureFolder(folder.captures)
    if tampers(attack) and not any(each.tampered for each in captures.observations()):
        raise InputError(
            f"'{entry.name}' changes the model that is sent, so it must be listed in a run's attacks."
        )
    planned = PlannedAttack(entry.name, attack, attack.prepare(captures.plan.language))
    seed = captures.plan.seed if settings.seed is None else settings.seed

    def record(status: str, error: str | None) -> dict[str, Any]:
        # Where the folder is a whole run's, the status stays that run's.
        return update_results(
            folder, **({} if folder.config.exists() else {"status": status, "error": error})
        )

    try:
        failures = _attack(folder, [planned], seed, settings.device, load_code)
    except KeyboardInterrupt:
        record("interrupted", None)
        raise
    return _finish(record("failed" if failures else "complete", failures), folder, failures)


def _train(plan: RunPlan, folder: RunFolder, launch: Launch) -> None:
    work = plan.server.rounds + len(plan.server.evaluate_rounds)
    with progress_bars() as track:
        report = track("training and evaluation")
        run_federation(
            folder,
            launch,
            len(plan.clients),
            plan.backend,
            lambda progress: report(len(progress.rounds) + len(progress.evaluations), work),
        )


def _attack(
    folder: RunFolder, attacks: Sequence[PlannedAttack], seed: int, device: str, load_code: bool
) -> str | None:
    """Returns a description of the attacks that failed, if any did."""
    captures, failures = CaptureFolder(folder.captures, load_code), []
    for planned in attacks:
        for caveat in planned.caveats:
            terminal.warn(f"{short_name(planned.reference)}: {caveat}")
        work = AttackRun(
            planned.reference, planned.attack, folder, captures, seed, choose_device(device), planned.caveats
        )
        with progress_bars() as track:
            failures += [
                f"The attack '{each.attack}' failed on {each.client}, round {each.round}: {each.reason}"
                for each in work.run(track)
                if each.status == "failed"
            ]
    return "\n".join(failures) or None


def _finish(results: dict[str, Any], folder: RunFolder, failures: str | None) -> dict[str, Any]:
    show_results(results, folder)
    if failures:
        raise RunError(failures)
    return results


def _config_as_data(config: Config) -> dict[str, Any]:
    clients = {
        name: entry.model_dump(mode="json", exclude_defaults=True) for name, entry in config.clients.items()
    }
    defenses = [listed.entry.model_dump(mode="json") for listed in load_stack(config.defenses)]
    return {**config.model_dump(mode="json"), "clients": clients, "defenses": defenses}


def _describe(plan: RunPlan, folder: RunFolder) -> dict[str, Any]:
    """The part of the results that comes from the federation."""
    progress = read_progress(folder)
    final = next((entry for entry in progress.evaluations if entry["round"] == plan.server.rounds), {})
    clients = []
    for client in plan.clients:
        name, splits = client.data.name, client.data.splits
        memory = Client(name, len(splits.train), memory_file=plan.memory_file(folder, name))
        defenses = [listed.name for listed in client.stack]
        # Only DP-SGD earns an epsilon. A ledger's entry from an earlier run says nothing of a run without it.
        privacy = memory.recall("privacy") if {"dp_sgd", "DpSgd"} & set(defenses) else None
        clients.append(
            {
                "name": name,
                "synthetic": client.data.synthetic,
                "records": {part: len(records) for part, records in splits._asdict().items()},
                "defenses": defenses,
                "bytes_sent": sum(entry["replies"][name]["bytes_sent"] for entry in progress.rounds),
                "privacy": privacy,
            }
        )
    return {
        "path": str(folder.path),
        "config": {
            key: value for key, value in _config_as_data(plan.config).items() if key != "private_seed"
        },
        "private_seed_fixed": plan.config.private_seed != "random",
        "warnings": plan.warnings,
        "clients": clients,
        "rounds": progress.rounds,
        "utility": {
            "metric": METRICS[plan.config.task],
            "value": final.get("test"),
            "dev": final.get("dev"),
            "test": final.get("test"),
            "history": progress.evaluations,
        },
    }
