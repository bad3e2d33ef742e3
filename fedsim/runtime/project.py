"""Simulating a Flower project of the user's own, on a Ray that stays on loopback."""

import contextlib
import importlib
import os
import sys
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from fedsim.base.errors import InputError, RunError
from fedsim.planning.resources import Backend
from fedsim.runtime.child import Child, Parent
from fedsim.runtime.environment import child_environment
from fedsim.runtime.ray_session import start_ray

if TYPE_CHECKING:
    from flwr.app import Context, Message
    from flwr.serverapp import Grid

RunConfig = dict[str, bool | float | int | str]


def simulate_project(folder: Path, nodes: int, overrides: list[str], backend: Backend) -> None:
    from fedsim.flower.private import flatten_dict, parse_config_args

    try:
        app = tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["flwr"]["app"]
        references = [app["components"][kind] for kind in ("serverapp", "clientapp")]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder}/pyproject.toml does not name a Flower app in tool.flwr.app.components: {error}"
        ) from error
    try:
        defaults, given = flatten_dict(app.get("config", {})), parse_config_args(overrides or None)
    except ValueError as error:
        raise InputError(f"--run-config cannot be read: {error}") from error
    if unknown := sorted(given.keys() - defaults.keys()):
        raise InputError(f"The app has no run config '{unknown[0]}'. It has: {', '.join(defaults)}.")
    order = {"folder": str(folder.absolute()), "references": references, "nodes": nodes, "backend": backend}
    environment = {**child_environment(None), "HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")}
    with contextlib.closing(Child(__name__, order, environment, verbose=True, afresh=True)) as child:
        list(child.ask({**defaults, **given}))


@dataclass(frozen=True)
class _Configured:
    """Flower's `run_simulation` passes no run config on."""

    reference: str
    run_config: RunConfig

    def __call__(self, message: "Message | Grid", context: "Context") -> "Message | None":
        # Flower passes a ClientApp these by name. A ServerApp gets its grid first.
        module, _, attribute = self.reference.partition(":")
        app: Any = reduce(getattr, attribute.split("."), importlib.import_module(module))
        before, context.run_config = context.run_config, self.run_config
        try:
            return app(message, context)
        finally:
            context.run_config = before


def run_server(app: "Callable[[Grid, Context], object]", grid: "Grid", context: "Context") -> None:
    """Raises RunError for the failures that Flower would end with as a success."""
    from fedsim.runtime.replies import CountingGrid

    counting = CountingGrid(grid)
    try:
        app(cast("Grid", counting), context)
    except SystemExit as ended:
        if ended.code:
            raise RunError(f"The ServerApp exited with: {ended.code}") from None
    counting.raise_for_failures()


def serve(
    parent: Parent, scratch: Path, folder: str, references: list[str], nodes: int, backend: Backend
) -> None:
    sys.path.insert(0, folder)
    start_ray(backend["init_args"], scratch, backend["object_store_wanted"])
    from flwr.serverapp import ServerApp

    from fedsim.flower.private import run_simulation

    def simulate(run_config: RunConfig) -> None:
        server = ServerApp()
        server.main()(partial(run_server, _Configured(references[0], run_config)))
        client: Any = _Configured(references[1], run_config)
        run_simulation(
            server, client, nodes, backend_config={"client_resources": backend["client_resources"]}
        )

    parent.serve(simulate)
