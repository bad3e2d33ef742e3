"""The `fedsim` command. Imports wait inside the commands, so that --help answers at once."""

import shlex
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedsim.base import terminal
from fedsim.cli import data
from fedsim.cli.exits import run_command
from fedsim.cli.startup import fork_server_ahead, load_libraries

if TYPE_CHECKING:
    from fedsim.decision.gate import Gate
    from fedsim.store.results import Results

app = typer.Typer(
    help="Measure how much private text federated training leaks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app, name="data")

Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A dotted key and a YAML value.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from what --out holds, repeating nothing.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what it would cost.")]
FailOnLeak = Annotated[
    bool,
    typer.Option(
        "--fail-on-leak", help="Exit with 3 unless every verdict is `no leak found` or `within limit`."
    ),
]
GateObserver = Annotated[
    str, typer.Option("--observer", help="Whose verdict the gate goes by: server, client or released.")
]
TimeLimit = Annotated[
    str | None,
    typer.Option(metavar="10m", help="Stop attacking after this long, and spend it where it tells most."),
]
FailAbove = Annotated[
    list[str] | None,
    typer.Option(
        metavar="METRIC=VALUE", help="Exit with 3 if a score is higher, or a stronger attack's might be."
    ),
]
OverChance = Annotated[
    bool, typer.Option("--over-chance", help="Have --fail-above compare the margin over chance.")
]
ShowText = Annotated[
    bool, typer.Option("--show-text", help="Print true and recovered text even if the output is no terminal.")
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedsim {metadata.version('fedsim')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


@app.command()
def run(
    config: Annotated[Path | None, typer.Argument(help="A YAML file. Without it, the defaults.")] = None,
    assignments: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: a new one in runs/.")] = None,
    resume: Resume = False,
    fail_on_leak: FailOnLeak = False,
    observer: GateObserver = "server",
    fail_above: FailAbove = None,
    over_chance: OverChance = False,
    time_limit: TimeLimit = None,
    show_text: ShowText = False,
) -> None:
    """Train a federation, capture its updates, attack them and print the scores."""
    with fork_server_ahead(will_train=not resume):
        from fedsim.config.loading import load_config
        from fedsim.config.overrides import parse_assignments
        from fedsim.decision.gate import Gate
        from fedsim.workflow.clock import Clock
        from fedsim.workflow.resuming import config_to_use

        clock = Clock.limited_to(time_limit)
        gate = Gate.parse(fail_above or [], over_chance, fail_on_leak, observer)
        checked = load_config(config_to_use(config, out, resume), parse_assignments(assignments or []))
        load_libraries()

        from fedsim.runtime.launch import Runtime
        from fedsim.workflow.job import Job

        _apply(gate, Job(checked, Runtime(), show_text=show_text, gate=gate, clock=clock).run(out, resume))


def _apply(gate: "Gate", results: "Results") -> None:
    gate.apply(results)
    if gate.flags:
        terminal.say(f"The run passes {gate.flags}.")


@app.command()
def attack(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder. It needs only captures/.")],
    name: Annotated[
        str | None,
        typer.Option("--attack", metavar="NAME", help="A name, or file.py:Name. Default: those of a run."),
    ] = None,
    assignments: Assignments = None,
    load_defense_code: Annotated[
        bool,
        typer.Option("--load-defense-code", help="Run the defense files that the captures name, to adapt."),
    ] = False,
    fail_on_leak: FailOnLeak = False,
    observer: GateObserver = "server",
    time_limit: TimeLimit = None,
    show_text: ShowText = False,
) -> None:
    """Attack stored captures, and score the result if truth/ is there."""
    load_libraries()
    from fedsim.config.overrides import parse_overrides
    from fedsim.config.schema import DEFAULT_ATTACKS, PluginEntry
    from fedsim.config.validation import validate
    from fedsim.decision.gate import Gate
    from fedsim.workflow.audit import AttackSettings, attack_stored
    from fedsim.workflow.clock import Clock

    clock = Clock.limited_to(time_limit)
    options = parse_overrides(assignments or [])
    settings = validate(
        AttackSettings, {key: options.pop(key) for key in AttackSettings.model_fields if key in options}
    )
    listed = [PluginEntry.model_validate(each) for each in ([name] if name else DEFAULT_ATTACKS)]
    entries = [validate(PluginEntry, {**each.options, **options, "name": each.name}) for each in listed]
    gate = Gate.parse([], False, fail_on_leak, observer)
    _apply(gate, attack_stored(folder, entries, settings, load_defense_code, show_text, gate, clock))


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run or a study.")],
    redact: Annotated[
        bool, typer.Option("--redact", help="Write a copy without private text to DIR/redacted.")
    ] = False,
) -> None:
    """Write report.html again, after scoring whatever is new."""
    from fedsim.workflow.reporting import report_on

    report_on(folder.absolute(), redact)


@app.command()
def study(
    name: Annotated[
        str, typer.Argument(metavar="NAME|FILE.yaml", help="`fedsim list` shows the shipped ones.")
    ],
    scale: Annotated[str, typer.Option(help="smoke, cpu or paper.")] = "cpu",
    assignments: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="The study's folder. Default: a new one in runs/.")] = None,
    resume: Resume = False,
    dry_run: DryRun = False,
) -> None:
    """Run a grid of federations, and write tables, plots and a report."""
    from fedsim.config.overrides import parse_assignments
    from fedsim.study.loading import load_study

    checked = load_study(name, scale, parse_assignments(assignments or []))

    with fork_server_ahead(will_train=not dry_run and not checked.study.experiment):
        load_libraries()
        from fedsim.study.running import run_study

        run_study(checked, out, resume, dry_run)


@app.command()
def recommend(
    config: Annotated[Path, typer.Argument(help="The YAML file of your job.")],
    assignments: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="Its folder. Default: a new one in runs/.")] = None,
    resume: Resume = False,
    dry_run: DryRun = False,
) -> None:
    """Find the most useful setting of your job that stays within its risk limit."""
    from fedsim.config.loading import load_config
    from fedsim.config.overrides import parse_assignments

    checked = load_config(config, parse_assignments(assignments or []))

    with fork_server_ahead(will_train=not dry_run):
        load_libraries()
        from fedsim.study.recommend.command import recommend

        recommend(checked, _command("recommend", config, assignments=assignments), out, resume, dry_run)


@app.command()
def compare(
    defense: Annotated[str, typer.Argument(help="file.py:Name, or {name: file.py:Name, option: value}.")],
    config: Annotated[Path | None, typer.Argument(help="A job's YAML file. Default: a small job.")] = None,
    assignments: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="Its folder. Default: a new one in runs/.")] = None,
    resume: Resume = False,
    dry_run: DryRun = False,
) -> None:
    """Check a defense, sweep its strength, and set it against the shipped ones at equal utility."""
    from fedsim.config.loading import load_config
    from fedsim.config.overrides import parse_assignments
    from fedsim.config.yaml_text import parse_yaml

    entry, overrides = parse_yaml(defense, "The defense"), parse_assignments(assignments or [])
    job = load_config(config) if config else None
    with fork_server_ahead(will_train=not dry_run):
        load_libraries()
        from fedsim.study.compare import compare, load_comparison

        command = _command("compare", defense, config, assignments=assignments)
        compare(load_comparison(entry, job, overrides, command), out, resume, dry_run)


def _command(*arguments: object, assignments: list[str] | None) -> str:
    flags = [part for assignment in assignments or [] for part in ("--set", assignment)]
    return shlex.join(["fedsim", *map(str, filter(None, arguments)), *flags])


@app.command()
def export(
    config: Annotated[Path, typer.Argument(help="The YAML file of your job.")],
    out: Annotated[Path, typer.Option(help="A new folder for the project.")],
    assignments: Assignments = None,
) -> None:
    """Write a Flower project that trains this config on real nodes, and audits nothing."""
    from fedsim.config.loading import load_config
    from fedsim.config.overrides import parse_assignments

    checked = load_config(config, parse_assignments(assignments or []))

    from fedsim.workflow.export import export_project

    export_project(checked, out)


@app.command("import")
def import_pair(
    before: Annotated[Path, typer.Argument(help="The weights that a client was sent: a file or a folder.")],
    after: Annotated[Path, typer.Argument(help="The weights that it sent back.")],
    model: Annotated[str, typer.Option(help="A hub name or folder with the architecture and the tokenizer.")],
    out: Annotated[Path, typer.Option(help="A new folder for the capture.")],
    assignments: Assignments = None,
) -> None:
    """Make a capture of two weight files from any framework. --set says how the client trained."""
    from fedsim.config.overrides import parse_overrides
    from fedsim.workflow.pair import import_pair

    import_pair(before, after, model, out, parse_overrides(assignments or []))


@app.command("audit-model")
def audit_model(
    tuned: Annotated[str, typer.Argument(help="A fine-tuned model or adapter: a folder, file or hub name.")],
    base: Annotated[str, typer.Option(help="The public model that it was fine-tuned from.")],
    trained: Annotated[str, typer.Option(metavar="FILE", help="Records that it was trained on.")],
    unused: Annotated[
        str, typer.Option(metavar="FILE", help="Records like them that it was not trained on.")
    ],
    out: Annotated[Path | None, typer.Option(help="A new folder. Default: a new one in runs/.")] = None,
    assignments: Assignments = None,
    fail_on_leak: FailOnLeak = False,
    fail_above: FailAbove = None,
    over_chance: OverChance = False,
    observer: Annotated[str, typer.Option(hidden=True)] = "released",
) -> None:
    """Test whether anyone with a fine-tuned model can tell which records it was trained on."""
    load_libraries()
    from fedsim.config.overrides import parse_overrides
    from fedsim.decision.gate import Gate
    from fedsim.workflow.audit_model import audit_model, check_gate

    gate = check_gate(Gate.parse(fail_above or [], over_chance, fail_on_leak, observer))
    _apply(gate, audit_model(tuned, base, (trained, unused), out, parse_overrides(assignments or [])))


@app.command("list")
def list_plugins() -> None:
    """Show the attacks, defenses and studies that are installed."""
    from fedsim.cli.catalogue import show_catalogue

    show_catalogue()


@app.command()
def bench(
    assignments: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="Also write the figures to this JSON file.")] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Instead, run every task, defense and attack once against the CPU."),
    ] = False,
) -> None:
    """Time the gradient-matching engine against plain double backward, or check a device."""
    from fedsim.base.plugins import experiment
    from fedsim.config.overrides import parse_overrides

    experiment("bench").load()(parse_overrides(assignments or []), out, check)


def main() -> None:
    run_command(app)
