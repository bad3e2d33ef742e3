"""The server of a deployed federation: a run's own, which captures nothing and asks for no evaluation."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.base import terminal
from fedsim.base.errors import InputError
from fedsim.config.schema import Config
from fedsim.models.hub import hub_access
from fedsim.planning.deployment import ConfigOrFile, Deployment
from fedsim.planning.launch import Launch, default_app
from fedsim.planning.run import plan_run
from fedsim.store.folder import RunFolder
from fedsim.store.lock import locked
from fedsim.store.plans import Progress, ServerPlan
from fedsim.workflow.resuming import roll_back

if TYPE_CHECKING:
    from flwr.serverapp import Grid

# The server knows no client's number of records, so it cannot tell how long a round takes.
_PATIENCE_SECONDS = 24 * 3600


def serve(grid: "Grid", config: ConfigOrFile, out: str | Path, resume: bool = False) -> None:
    """Train with nodes that call `client_round`, and save the model in `out`, under `model/`.

    Args:
        grid: As a `ServerApp` gets it.
        config: A YAML file's path, or a mapping. It must settle the labels, and list the `clients`.
        out: The absolute path of a new folder.
        resume: Go on from the last finished round in `out`. Nodes pay for no round twice.
    """
    deployment, folder = Deployment.load(config), RunFolder(Path(out))
    if not folder.path.is_absolute():
        raise InputError("""Give the server's folder as an absolute path: --run-config 'out="/FOLDER"'.""")
    with hub_access(deployment.config.offline):
        plan = _plan(deployment.config)
        if resume and folder.server_plan.exists():
            if _binding(ServerPlan.load(folder.server_plan)) != _binding(plan):
                raise InputError(f"The training in {out} began under another config. Choose another `out`.")
        else:
            plan.save(RunFolder.create(folder.path).server_plan)
        with locked(folder.path):
            if not Progress.of(folder).finished:
                roll_back(folder, plan.timeout)
                importlib.import_module(default_app()).Server(grid, folder).train()
    terminal.say(f"Model: {folder.model}")


def _plan(config: Config) -> ServerPlan:
    plan = plan_run(config, Launch(), here=[]).server
    return plan.model_copy(
        update={"evaluate_rounds": (), "timeout": config.server.timeout or _PATIENCE_SECONDS}
    )


def _binding(plan: ServerPlan) -> str:
    return plan.model_dump_json(exclude={"model": {"run_id"}, "server": {"timeout"}, "timeout": True})
