"""The `flower-simulation` command, with the flags that it had while Flower shipped it."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from fedsim.cli.exits import run_command
from fedsim.errors import InputError

command = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@command.command()
def simulate(
    app: Annotated[str, typer.Option(help="A module with server_app and client_app: experiments.fedattack.")],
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
    settings = dict(parse_run_config(" ".join(run_config or [])))
    source, out = settings.pop("config", None), settings.pop("out", None)
    config = load_config(None if source is None else str(source), settings.items())

    from fedsim.job import Job
    from fedsim.runtime.launch import Launch, Runtime
    from fedsim.runtime.resources import BackendConfig

    resources = validate(BackendConfig, _parse_json(backend_config), "--backend-config")
    Job(config, Runtime(Launch(app, num_supernodes, resources, verbose))).run(
        None if out is None else Path(str(out))
    )


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_hook=lambda keys: {key.replace("-", "_"): keys[key] for key in keys})
    except ValueError as error:
        example = '{"client_resources": {"num_cpus": 1}}'
        raise InputError(f"--backend-config is not JSON: {error}. An example: {example}") from None


def main() -> None:
    run_command(command)
