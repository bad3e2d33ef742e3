"""results.json: built from what the run folder holds, so that it can be built again."""

import platform
from datetime import date
from importlib import metadata

from fedsim.config.schema import Config
from fedsim.data.people import count_people, privacy_unit
from fedsim.data.tasks import find_task
from fedsim.decision.facts import ClientFacts
from fedsim.planning.origin import config_as_data
from fedsim.planning.run import RunPlan
from fedsim.report.verdicts import describe_verdicts
from fedsim.scoring.results import FolderScorer, given_names
from fedsim.scoring.utility import with_baselines
from fedsim.store.attendance import identifiers_sent, rounds_sent
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress, ServerPlan
from fedsim.store.results import ClientSummary, Evaluation, HeldOut, Results, Round, Utility
from fedsim.workflow.privacy import add_privacy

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
    results.verdicts = describe_verdicts(
        results.attacks, results.controls, _facts(results, folder), results.private_seed_fixed
    )
    if results.utility.history:
        results.utility = with_baselines(results.utility, folder, find_task(results.config["task"]))
    results.save(folder.results)
    return results


def _facts(results: Results, folder: RunFolder) -> dict[str, ClientFacts]:
    """For every client that was planned or sent anything, under the name that results give it."""
    stored = rounds_sent(folder) or {}
    given = given_names(folder, stored)
    sent = {given.get(name, name): rounds for name, rounds in stored.items()}
    planned = {client.name: client for client in results.clients}
    # Someone else's app has no plan of ours, and its audit speaks for the rounds that it saw.
    is_finished = not folder.server_plan.exists() or (
        len(Progress.of(folder).rounds) == ServerPlan.load(folder.server_plan).rounds
    )
    facts = {}
    for name in dict.fromkeys([*planned, *sent]):
        client = planned.get(name) or ClientSummary(name=name)
        facts[name] = ClientFacts(
            rounds=sent.get(name),
            people=(client.people or {}).get("train"),
            records=(client.records or {}).get("train"),
            unit=client.unit,
            is_finished=is_finished,
            guarantees=client.guarantees,
            claim=client.privacy.claim if client.privacy else None,
            refutation=client.privacy.refutation if client.privacy else None,
            risk_limit=results.risk_limit,
            identifiers=identifiers_sent(folder, name, sent.get(name, ())),
        )
    return facts


def describe_plan(plan: RunPlan, folder: RunFolder) -> dict[str, object]:
    """The results' fields that are known at the start. Of a client on another host, only the name is."""
    planned = {
        client.data.name: ClientSummary(
            name=client.data.name,
            synthetic=client.data.synthetic,
            records={part: len(records) for part, records in client.data.splits._asdict().items()},
            people={part: count_people(records) for part, records in client.data.splits._asdict().items()},
            unit=privacy_unit(client.data.splits.train),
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
    add_privacy(clients, folder, config)
    for client in clients:
        replies = [each.replies[client.name] for each in rounds if client.name in each.replies]
        client.bytes_sent = sum(reply.bytes_sent for reply in replies)
        client.defenses = replies[0].defenses if replies else client.defenses
    metric = find_task(config.task).metric
    utility = Utility(metric=metric, value=final.test, dev=final.dev, test=final.test, history=history)
    fixed_seed = {"private_seed_fixed": True} if progress.fixed_seed else {}
    return {"clients": clients, "rounds": rounds, "utility": utility, **fixed_seed}


def forget_dropouts(folder: RunFolder) -> None:
    """A client may have trained before it dropped out. That batch reached no update, so it is no truth."""
    for round_record in Progress.of(folder).rounds:
        for name in round_record.get("dropped", ()):
            folder.truth(name, round_record["round"]).unlink(missing_ok=True)
            folder.participation(name, round_record["round"]).unlink(missing_ok=True)
