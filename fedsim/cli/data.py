"""`fedsim data`: look at a file, convert it, or write the synthetic sets."""

import json
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Inspect, convert and generate data.", no_args_is_help=True)


@app.command()
def generate(out: Annotated[Path, typer.Option(help="The folder to write to.")]) -> None:
    """Write the built-in synthetic data as JSON Lines."""
    from fedsim.data.synthetic import DOMAINS
    from fedsim.data.synthetic import generate as generate_domain

    out.mkdir(parents=True, exist_ok=True)
    for domain in DOMAINS:
        for language in ("en", "zh"):
            records = [record for part in generate_domain(domain, language) for record in part]
            lines = (json.dumps(record.to_json(), ensure_ascii=False) + "\n" for record in records)
            (out / f"{domain}.{language}.jsonl").write_text("".join(lines), encoding="utf-8")
