"""A node on a host of its own, which plans for itself from its own config and data."""

from pathlib import Path

from fedsim.base.errors import Refusal
from fedsim.config.loading import load_config
from fedsim.data.notes import without_examples
from fedsim.models.hub import hub_access
from fedsim.planning.launch import Launch
from fedsim.planning.origin import record_start, require_same_config, require_same_sources
from fedsim.planning.run import plan_run
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ModelPlan

# These may differ from host to host.
_OWN = {"name", "adapter_folder", "run_id"}


def prepare_node(config_file: Path, client: str, out: Path, offered: ModelPlan) -> RunFolder:
    """The node's folder for this run, under `out`. Of the server's offer, only the run's id is taken over."""
    folder = RunFolder(out.absolute() / str(offered.run_id))
    config = load_config(config_file, [("attacks", [])])
    if folder.config.exists():
        # The server picks the id, and must not bring back the defenses of an earlier config with it.
        require_same_config(folder, config)
        require_same_sources(folder, config)
        return folder
    if client not in config.clients:
        raise Refusal(f"{config_file} has no client '{client}'.")
    if config.clients[client].partition:
        raise Refusal(f"clients.{client} has `partition`, but a node is one client.")
    with hub_access(config.offline):
        plan = plan_run(config, Launch(), here=[client])
    ours, theirs = (model.model_dump(exclude=_OWN) for model in (plan.server.model, offered))
    if differing := [key for key in ours if ours[key] != theirs[key]]:
        raise Refusal(f"the server's model differs from that of {config_file} in {', '.join(differing)}.")
    for warning in plan.warnings:
        print(f"fedsim: {without_examples(warning)}", flush=True)
    folder.path.mkdir(parents=True, exist_ok=True, mode=0o700)
    plan.with_run_id(offered.run_id).save(folder)
    record_start(folder, config)
    return folder
