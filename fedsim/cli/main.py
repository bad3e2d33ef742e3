"""The `fedsim` command. Imports wait inside the commands, so that --help answers at once."""

from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli import data
from fedsim.cli.exits import run_command

app = typer.Typer(
    help="Measure how much private text federated BERT training leaks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app, name="data")

Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A dotted key and a YAML value.")
]


@app.command()
def run(
    config: Annotated[Path | None, typer.Argument(help="A YAML file. Without it, the defaults.")] = None,
    assignments: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: a new one in runs/.")] = None,
) -> None:
    """Train a federation, capture its updates, attack them and print the scores."""
    from fedsim.config.loading import load_config
    from fedsim.config.overrides import parse_assignments

    checked = load_config(config, parse_assignments(assignments or []))

    from fedsim.job import run_config
    from fedsim.runtime.launch import Launch

    run_config(checked, out, Launch())


@app.command()
def attack(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder. It needs only captures/.")],
    name: Annotated[str, typer.Option("--attack", metavar="NAME", help="A name, or file.py:Name.")],
    assignments: Assignments = None,
    load_defense_code: Annotated[
        bool,
        typer.Option("--load-defense-code", help="Run the defense files that the captures name, to adapt."),
    ] = False,
) -> None:
    """Attack stored captures, and score the result if truth/ is there."""
    from fedsim.config.overrides import parse_overrides
    from fedsim.config.schema import PluginEntry
    from fedsim.config.validation import validate
    from fedsim.job import AttackSettings, attack_stored

    options = parse_overrides(assignments or [])
    settings = validate(
        AttackSettings, {key: options.pop(key) for key in AttackSettings.model_fields if key in options}
    )
    attack_stored(folder, validate(PluginEntry, {**options, "name": name}), settings, load_defense_code)


@app.command("list")
def list_plugins() -> None:
    """Show the attacks and defenses that are installed, with their options."""
    from fedsim.display.catalogue import show_catalogue

    show_catalogue()


@app.command()
def bench(
    assignments: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="Also write the figures to this JSON file.")] = None,
) -> None:
    """Time the gradient-matching engine against plain double backward."""
    import importlib

    from fedsim.config.overrides import parse_overrides

    # Found by name, as apps are: the framework does not depend on the attacks.
    importlib.import_module("experiments.bench").main(parse_overrides(assignments or []), out)


def main() -> None:
    run_command(app)
