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
_OWN = {"name", "adapter_folder", "run_id", "pairs", "label_map"}
_FIXED_SEED = "private_seed is fixed. Whoever guesses it can take this node's noise out of its updates."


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
    require_same_model(plan.server.model, offered, str(config_file))
    if plan.server.model.pairs and not offered.pairs:
        raise Refusal(
            "its records are pairs of texts, and the server would attack them as single ones. In every "
            f"host's config, name both columns under clients.{client}.text."
        )
    fixed = [_FIXED_SEED] if config.private_seed != "random" else []
    for warning in [*plan.warnings, *fixed]:
        print(f"fedsim: {without_examples(warning)}", flush=True)
    folder.path.mkdir(parents=True, exist_ok=True, mode=0o700)
    plan.with_run_id(offered.run_id).save(folder)
    record_start(folder, config)
    return folder


def require_same_model(own: ModelPlan, offered: ModelPlan, source: str) -> None:
    ours, theirs = _comparable(own), _comparable(offered)
    if differing := [key for key in ours if ours[key] != theirs[key]]:
        raise Refusal(f"the server's model differs from that of {source} in {', '.join(differing)}.")


def _comparable(model: ModelPlan) -> dict[str, object]:
    """A tuning's files lie in another folder on each host."""
    tunings = [
        {key: Path(value).name if isinstance(value, str) else value for key, value in entry}
        for entry in model.tunings
    ]
    return {**model.model_dump(exclude=_OWN), "tunings": tunings}
