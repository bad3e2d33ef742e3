"""`fedsim data`: look at a file, convert it, or write out the synthetic sets."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from fedsim.base import terminal
from fedsim.base.errors import InputError

if TYPE_CHECKING:
    from fedsim.workflow.inspection import Request

app = typer.Typer(help="Inspect, convert and generate data.", no_args_is_help=True)

File = Annotated[str, typer.Argument(help="A file, a folder, hf:NAME or builtin:DOMAIN.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="A key of a client's entry, such as text=body, or model, language, max_length or long_text.",
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Replace what is already there.")]


@app.command()
def inspect(
    file: File,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    settings: Settings = None,
) -> None:
    """Show how a file is understood, and how much of it the model would see."""
    from fedsim.display.inspection import show_summary
    from fedsim.workflow.inspection import inspect_source

    summary = inspect_source(_request(file, settings))
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
    else:
        show_summary(summary)
    for warning in summary["warnings"]:
        terminal.warn(warning)


@app.command()
def convert(
    file: File,
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
    settings: Settings = None,
    force: Force = False,
) -> None:
    """Write what was read as plain JSON Lines."""
    from fedsim.data.corpus import read_corpus
    from fedsim.data.export import check_target, write_records

    request = _request(file, settings)
    if out.is_file() and Path(file).is_file() and out.samefile(file):
        raise InputError(f"--out names the file that is being read, {file}. Choose another name.")
    check_target(out, force)
    corpus = read_corpus(request, request.language or "en")
    write_records(corpus.records, out, with_persons=corpus.people_by != "text")
    if corpus.people_by != "text":
        terminal.say("People are numbered in the field 'person'. Read the file with `person: person`.")
    for remark in corpus.notes.remarks + request.remarks_on_run_options():
        terminal.say(remark)
    for warning in corpus.notes.warnings:
        terminal.warn(warning)
    terminal.say(f"Wrote {len(corpus.records):,} records to {out}.")


@app.command()
def generate(
    out: Annotated[Path, typer.Option(help="The folder to write to.")], force: Force = False
) -> None:
    """Write the built-in synthetic data as JSON Lines, one file for each domain and language."""
    from fedsim.data import synthetic
    from fedsim.data.export import check_target, write_records
    from fedsim.data.records import Language

    targets = {
        out / f"{domain}.{language}.jsonl": (domain, language)
        for domain in synthetic.DOMAINS
        for language in get_args(Language)
    }
    for path in targets:
        check_target(path, force)
    for path, (domain, language) in targets.items():
        records = [record for split in synthetic.generate(domain, language) for record in split]
        write_records(records, path)
        terminal.say(f"Wrote {len(records):,} synthetic records to {path}.")


def _request(file: str, settings: list[str] | None) -> "Request":
    from fedsim.config.overrides import parse_overrides
    from fedsim.config.validation import validate
    from fedsim.workflow.inspection import Request

    return validate(Request, {**parse_overrides(settings or []), "path": file})
