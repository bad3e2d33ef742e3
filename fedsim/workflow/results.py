"""results.json: built from what the run folder holds, so that it can be built again."""

import platform
from datetime import date
from importlib import metadata

from fedsim.config.schema import Config
from fedsim.data.tasks import find_task
from fedsim.planning.origin import config_as_data
from fedsim.planning.run import RunPlan
from fedsim.report.verdicts import describe_verdicts
from fedsim.scoring.results import FolderScorer
from fedsim.scoring.utility import with_baselines
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress
from fedsim.store.results import ClientSummary, Evaluation, HeldOut, Results, Round, Utility
from fedsim.workflow.privacy import describe_privacy

_PACKAGES = ("fedsim", "flwr", "ray", "torch", "transformers", "peft", "opacus")


def versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {"python": platform.python_version(), **{package: version(package) for package in _PACKAGES}}


def update_results(folder: RunFolder, **fields: object) -> Results:
    """Change the given fields, score every stored attempt, and write the file."""
    earlier = (
        Results.load(folder.results)
        if folder.results.exists()
        else Results(versions=versions(), date=str(date.today()))
    )
    results = earlier.model_copy(update=fields)
    results.attacks, results.controls = FolderScorer(folder, earlier).attacks_and_controls()
    clients = [client.name for client in results.clients]
    results.verdicts = describe_verdicts(
        results.attacks, results.controls, clients, results.private_seed_fixed
    )
    if results.utility.history:
        results.utility = with_baselines(results.utility, folder, find_task(results.config["task"]))
    results.save(folder.results)
    return results


def describe_plan(plan: RunPlan, folder: RunFolder) -> dict[str, object]:
    """The results' fields that are known at the start. Of a client on another host, only the name is."""
    planned = {
        client.data.name: ClientSummary(
            name=client.data.name,
            synthetic=client.data.synthetic,
            records={part: len(records) for part, records in client.data.splits._asdict().items()},
            defenses=[listed.name for listed in client.stack],
        )
        for client in plan.clients
    }
    return {
        "path": str(folder.path),
        "config": {key: value for key, value in config_as_data(plan.config).items() if key != "private_seed"},
        "private_seed_fixed": plan.config.private_seed != "random",
        "warnings": plan.warnings,
        "clients": [planned.get(name) or ClientSummary(name=name) for name in plan.server.clients],
    }


def describe_progress(folder: RunFolder, config: Config) -> dict[str, object]:
    """The fields of the results that come from the federation."""
    progress, clients = Progress.of(folder), Results.load(folder.results).clients
    rounds = list(map(Round.model_validate, progress.rounds))
    history = list(map(Evaluation.model_validate, progress.evaluations))
    final = next((each for each in history if each.round == config.rounds), HeldOut())
    privacy = describe_privacy(folder)
    for client in clients:
        replies = [each.replies[client.name] for each in rounds if client.name in each.replies]
        client.bytes_sent = sum(reply.bytes_sent for reply in replies)
        client.defenses = replies[0].defenses if replies else client.defenses
        client.privacy = privacy.get(client.name)
        if client.privacy and config.privacy_ledger:
            client.privacy.scope = "ledger"
    metric = find_task(config.task).metric
    utility = Utility(metric=metric, value=final.test, dev=final.dev, test=final.test, history=history)
    return {"clients": clients, "rounds": rounds, "utility": utility}


def forget_dropouts(folder: RunFolder) -> None:
    """A client may have trained before it dropped out. That batch reached no update, so it is no truth."""
    for round_record in Progress.of(folder).rounds:
        for name in round_record.get("dropped", ()):
            folder.truth(name, round_record["round"]).unlink(missing_ok=True)
            folder.participation(name, round_record["round"]).unlink(missing_ok=True)
