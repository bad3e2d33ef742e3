"""The `flower-simulation` command, with the flags that it had while Flower shipped it."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedsim.base.errors import InputError
from fedsim.cli.exits import run_command
from fedsim.cli.startup import fork_server_ahead, load_libraries

_FLOWERS_NODES = 2
# Stands in for the size of a model that is not known.
_BERT_BASE_BYTES = 440 << 20

command = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@command.command()
def simulate(
    app: Annotated[str, typer.Option(help="experiments.fedattack, or the folder of a Flower project.")],
    num_supernodes: Annotated[int | None, typer.Option(help="Must equal the number of clients.")] = None,
    run_config: Annotated[
        list[str] | None, typer.Option(help="""Config keys, plus config and out: 'rounds=3 out="runs/a"'.""")
    ] = None,
    backend: Annotated[str, typer.Option(help="Only ray.")] = "ray",
    backend_config: Annotated[str, typer.Option(help="JSON with client_resources and init_args.")] = "{}",
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Flower's and Ray's own logs.")] = False,
) -> None:
    """Train a federation on Flower's simulation engine, attack what its clients sent and print the scores."""
    from fedsim.config.loading import load_config
    from fedsim.config.overrides import parse_run_config
    from fedsim.config.validation import validate

    if backend != "ray":
        raise InputError(f"Unknown --backend '{backend}'. Flower has only 'ray'.")
    if Path(app, "pyproject.toml").is_file():
        _simulate_project(Path(app), num_supernodes, run_config or [], backend_config)
        return
    settings = dict(parse_run_config(" ".join(run_config or [])))
    source, out = settings.pop("config", None), settings.pop("out", None)
    config = load_config(None if source is None else str(source), settings.items())

    with fork_server_ahead():
        load_libraries()
        from fedsim.planning.launch import Launch
        from fedsim.planning.resources import BackendConfig
        from fedsim.runtime.launch import Runtime
        from fedsim.workflow.job import Job

        resources = validate(BackendConfig, _parse_json(backend_config), "--backend-config")
        Job(config, Runtime(Launch(app, num_supernodes, resources, verbose))).run(
            None if out is None else Path(str(out))
        )


def _simulate_project(folder: Path, nodes: int | None, overrides: list[str], backend_config: str) -> None:
    from fedsim.config.validation import validate
    from fedsim.planning.resources import BackendConfig, Machine, share_machine
    from fedsim.runtime.project import simulate_project

    asked = validate(BackendConfig, _parse_json(backend_config), "--backend-config")
    nodes = _FLOWERS_NODES if nodes is None else nodes
    if nodes < 1:
        raise InputError("--num-supernodes must be 1 or more.")
    simulate_project(
        folder, nodes, overrides, share_machine(asked, Machine.this_one(True), nodes, _BERT_BASE_BYTES)
    )


def _parse_json(text: str) -> dict[str, object]:
    try:
        return json.loads(text, object_hook=lambda keys: {key.replace("-", "_"): keys[key] for key in keys})
    except ValueError as error:
        example = '{"client_resources": {"num_cpus": 1}}'
        raise InputError(f"--backend-config is not JSON: {error}. An example: {example}") from None


def main() -> None:
    run_command(command)
