"""results.json: built from what the run folder holds, so that it can be built again."""

import platform
from importlib import metadata
from typing import Any

from fedsim.base.files import FORMAT, read_json, write_json
from fedsim.config.schema import Config
from fedsim.data.tasks import find_task
from fedsim.planning.origin import config_as_data
from fedsim.planning.run import RunPlan
from fedsim.scoring.rows import RowMaker
from fedsim.scoring.verdict import judge
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress
from fedsim.workflow.privacy import describe_privacy

_PACKAGES = ("fedsim", "flwr", "ray", "torch", "transformers", "peft", "opacus")


def versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {"python": platform.python_version(), **{package: version(package) for package in _PACKAGES}}


def update_results(folder: RunFolder, **fields: Any) -> dict[str, Any]:
    """Change the given fields, score every stored attempt, and write the file."""
    blank = {
        "status": "complete",
        "error": None,
        "config": {},
        "versions": versions(),
        "utility": {"metric": None, "value": None},
    }
    earlier = read_json(folder.results) if folder.results.exists() else {}
    attacks, controls = RowMaker(folder, earlier).attacks_and_controls()
    results = {**blank, **earlier, **fields, "attacks": attacks, "controls": controls}
    results["verdicts"] = judge([client["name"] for client in results.get("clients", [])], attacks)
    write_json(folder.results, results, indent=1)
    return {"format": FORMAT, **results}


def describe_plan(plan: RunPlan, folder: RunFolder) -> dict[str, Any]:
    """The part of the results that is known at the start. Of a client on another host, only the name is."""
    planned = {
        client.data.name: {
            "synthetic": client.data.synthetic,
            "records": {part: len(records) for part, records in client.data.splits._asdict().items()},
            "defenses": [listed.name for listed in client.stack],
        }
        for client in plan.clients
    }
    blank: dict[str, Any] = {
        "synthetic": False,
        "records": None,
        "defenses": [],
        "bytes_sent": 0,
        "privacy": None,
    }
    return {
        "path": str(folder.path),
        "config": {key: value for key, value in config_as_data(plan.config).items() if key != "private_seed"},
        "private_seed_fixed": plan.config.private_seed != "random",
        "warnings": plan.warnings,
        "clients": [{"name": name, **blank, **planned.get(name, {})} for name in plan.server.clients],
    }


def describe_progress(folder: RunFolder, config: Config) -> dict[str, Any]:
    """The part of the results that comes from the federation."""
    progress, clients = Progress.of(folder), read_json(folder.results)["clients"]
    final = next((entry for entry in progress.evaluations if entry["round"] == config.rounds), {})
    privacy = describe_privacy(folder)
    for client in clients:
        name = client["name"]
        replies = [entry["replies"][name] for entry in progress.rounds if name in entry["replies"]]
        client["bytes_sent"] = sum(reply["bytes_sent"] for reply in replies)
        client["defenses"] = replies[0]["defenses"] if replies else client["defenses"]
        client["privacy"] = privacy.get(name)
    return {
        "clients": clients,
        "rounds": progress.rounds,
        "utility": {
            "metric": find_task(config.task).metric,
            "value": final.get("test"),
            "dev": final.get("dev"),
            "test": final.get("test"),
            "history": progress.evaluations,
        },
    }
