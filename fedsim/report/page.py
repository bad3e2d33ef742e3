"""One HTML file that loads nothing."""

import base64
import hashlib
import sys
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from fedsim.base.errors import RunError
from fedsim.base.files import write_text
from fedsim.base.terminal import printable
from fedsim.config.yaml_text import dump_yaml
from fedsim.report import wording
from fedsim.report.plots import Plot, Series, draw
from fedsim.store.results import METRICS

Row = dict[str, Any]
_COLUMNS = ("rouge1", "rouge2", "rougeL", "nerr", "token_recovery", "token_precision", "crosstalk", "exact")
_CLIENT_CURVES = 6


def write_report(path: Path, results: Row) -> None:
    style, script, page = (_asset(name) for name in ("report.css", "report.js", "report.html.j2"))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_shown, trim_blocks=True
    )
    environment.filters |= {"number": wording.number, "yaml": dump_yaml}
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    rows, study = results["attacks"], results.get("study")
    plots = [Plot(**each) for each in study["plots"]] if study else _training_curves(results)
    text = environment.from_string(page).render(
        results=results,
        study=study,
        rows=rows,
        wording=wording,
        columns={name: METRICS[name] for name in _COLUMNS},
        language=(results.get("config") or {}).get("language", "en"),
        updates=[] if results.get("redacted") else list(map(_update, rows)),
        plots=[(plot.title, base64.b64encode(draw(plot, "svg")).decode()) for plot in plots],
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}",
    )
    write_text(path, text)


def _shown(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def _asset(name: str) -> str:
    # A Flower bundle leaves these files out, so under `flwr run` they come from the installed package.
    folders = [Path(__file__).parent, *(Path(entry, "fedsim", "report") for entry in sys.path)]
    for file in (folder / name for folder in folders if (folder / name).exists()):
        return file.read_text(encoding="utf-8")
    raise RunError(f"The report needs {name}. Install fedsim in the environment that runs the app.")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _update(row: Row) -> Row:
    """What the script needs to show one attack's records."""

    def sureness(index: int | None) -> str:
        if index is None or row["kind"] != "text":
            return ""
        if row["certified"] and row["certified"][index]:
            return "certified"
        return f"confidence {row['confidence'][index]:.2f}" if row["confidence"] else ""

    records = row["records"] or [
        {"truth": None, "recovered": text, "index": place} for place, text in enumerate(row["texts"])
    ]
    return {
        "client": row["client"],
        "attack": row["id"] + " (tampered model)" * row["tampered"],
        "round": str(row["round"]),
        "setting": row.get("setting", ""),
        "tokens": row["texts"][0] if row["kind"] == "tokens" else None,
        "records": [
            [
                each["truth"],
                each.get("entities", []),
                each["recovered"],
                each.get("marks", []),
                sureness(each["index"]),
            ]
            for each in records
        ],
    }


def _training_curves(results: Row) -> list[Plot]:
    def curve(label: str, points: list[tuple[int, float | None]], reference: bool = False) -> Series:
        known = {number: value for number, value in points if value is not None}
        return Series(label=label, x=list(known), y=list(known.values()), reference=reference)

    history = results["utility"].get("history") or []
    if len(history) < 2:
        return []
    series = [
        curve(f"all clients, {part}", [(each["round"], each[part]) for each in history])
        for part in ("test", "dev")
    ]
    names = list(history[0]["clients"])
    for name in names if 1 < len(names) <= _CLIENT_CURVES else ():
        series.append(
            curve(f"{name}, test", [(each["round"], each["clients"][name]["test"]) for each in history])
        )
    if baseline := results.get("baseline"):
        series.append(
            curve("undefended, test", [(each["round"], each["test"]) for each in baseline["history"]], True)
        )
    return [
        Plot(
            name="training",
            title="Training",
            x_label="Round",
            y_label=results["utility"]["metric"],
            series=series,
        )
    ]
