"""The app as `flwr run` loads it. No command has prepared a run, so the ServerApp does the whole job."""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from experiments.fedattack.client import client_app
from experiments.fedattack.server import Server
from fedsim.config.loading import load_config
from fedsim.config.overrides import parse_run_config
from fedsim.config.schema import DEFAULT_CLIENTS, Config
from fedsim.planning.launch import Launch
from fedsim.runtime.environment import private_ray_settings
from fedsim.runtime.launch import Runtime
from fedsim.runtime.ray_session import start_ray
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress
from fedsim.workflow.job import Job

__all__ = ["client_app", "server_app"]

SIMULATED = Path(sys.argv[0]).name == "flwr-simulation"
if SIMULATED:
    # Flower loads the app before it starts Ray, and takes one that is up. Its own would call out.
    os.environ.update(private_ray_settings())
    _scratch = tempfile.mkdtemp(prefix="fedsim-", dir="/tmp")
    atexit.register(shutil.rmtree, _scratch, ignore_errors=True)
    start_ray({}, Path(_scratch))

server_app = ServerApp()


class _OnGrid(Runtime):
    """The federation is up already."""

    def __init__(self, grid: Grid, launch: Launch) -> None:
        super().__init__(launch)
        self.grid = grid

    def train(self, folder: RunFolder, config: Config, watch: Callable[[Progress], None]) -> None:
        Server(self.grid, folder).train()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    asked = context.run_config
    source, out, settings = str(asked["config"]), str(asked["out"]), parse_run_config(str(asked["set"]))
    nodes = len(list(grid.get_node_ids())) if SIMULATED else None
    if nodes and not source and not any(key.startswith("clients") for key, _ in settings):
        # Flower simulates two nodes unless it is told otherwise.
        settings.insert(0, ("clients", dict(list(DEFAULT_CLIENTS.items())[:nodes])))
    job = Job(
        load_config(source or None, settings),
        _OnGrid(grid, Launch(supernodes=nodes)),
        None if SIMULATED else [],
    )
    job.run(Path(out) if out else None, bool(asked["resume"]))
