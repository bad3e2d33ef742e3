"""Flower's simulation engine, in a child process. It trains one run folder after another."""

import importlib
import os
from functools import partial
from pathlib import Path

from fedsim.planning.launch import default_app
from fedsim.planning.resources import Backend, share_cluster
from fedsim.runtime.child import Parent
from fedsim.runtime.environment import RUN_FOLDER
from fedsim.runtime.ray_session import join_ray, require_shared, start_ray


def serve(
    parent: Parent,
    scratch: Path,
    app: str,
    nodes: int,
    at_once: int,
    backend: Backend,
    address: str | None,
    offline: bool,
    verbose: bool,
) -> None:
    from flwr.app import Context
    from flwr.serverapp import Grid, ServerApp

    cluster, resources = [], backend["client_resources"]
    if address:
        cluster = join_ray(address, offline)
        resources = {**share_cluster([node["Resources"] for node in cluster], at_once), **resources}
    else:
        store = backend["object_store_wanted"]
        start_ray(backend["init_args"], scratch, store, parent.python, resources["num_cpus"])
    from fedsim.flower.private import run_simulation
    from fedsim.runtime.ray_arrays import answer, send_arrays_out_of_band

    send_arrays_out_of_band(read_in_place=app == default_app())
    module, serving = importlib.import_module(app), ServerApp()

    @serving.main()
    def train_on_request(grid: Grid, context: Context) -> None:
        def train(folder: str) -> None:
            if cluster:
                require_shared(Path(folder), cluster)
            os.environ[RUN_FOLDER] = folder
            module.server_app(grid, context)

        parent.serve(train)

    # Deprecated, but the only way to run Flower in the foreground.
    run_simulation(
        serving,
        partial(answer, module.client_app),
        num_supernodes=nodes,
        backend_config={"client_resources": resources},
        verbose_logging=verbose,
    )
