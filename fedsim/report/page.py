"""One HTML file that loads nothing."""

import base64
import functools
import hashlib
import re
import sys
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from fedsim.base.errors import RunError
from fedsim.base.files import write_text
from fedsim.base.terminal import printable
from fedsim.config.yaml_text import dump_yaml
from fedsim.report import approval, exposure, privacy, rewriting, utility, wording
from fedsim.report.curves import roc_curves, training_curves
from fedsim.report.findings import QUESTIONS
from fedsim.report.plots import draw
from fedsim.store.attack_result import AttackResult
from fedsim.store.evidence import METRICS
from fedsim.store.plots import Plot
from fedsim.store.results import Results

_COLUMNS = ("rouge1", "rouge2", "rougeL", "nerr", "token_recovery", "token_precision", "crosstalk", "exact")
_BY_PART = ("rougeL_first", "rougeL_second")


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
    )
    environment.filters |= {"number": wording.number, "yaml": dump_yaml, "code": _with_code}
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    return environment.get_template("report.html.j2")


def write_report(path: Path, results: Results) -> None:
    style, script = _asset("report.css"), _asset("report.js")
    rows, study = results.attacks, results.study
    by_part = [name for name in _BY_PART if any(row.score(name) is not None for row in rows)]
    text = _template().render(
        results=results,
        study=study,
        rows=rows,
        approval=approval,
        wording=wording,
        privacy=privacy,
        rewriting=rewriting,
        utility=utility,
        exposure=exposure,
        questions=QUESTIONS,
        columns={name: METRICS[name] for name in (*_COLUMNS, *by_part)},
        language=results.config.get("language", "en"),
        updates=[]
        if results.is_redacted
        else [
            _update(row)
            for row in rows
            if not row.method.tests_membership and row.outcome.status != "skipped"
        ],
        plots=_images(study.plots if study else training_curves(results)),
        roc=_images([] if study else roc_curves(results)),
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}",
    )
    write_text(path, text)


def _images(plots: list[Plot]) -> list[tuple[str, str]]:
    return [(plot.title, base64.b64encode(draw(plot, "svg")).decode()) for plot in plots]


def _with_code(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def _shown(value: object) -> object:
    return printable(value) if type(value) is str else value


def _asset(name: str) -> str:
    # A Flower bundle leaves these files out, so under `flwr run` they come from the installed package.
    folders = [Path(__file__).parent, *(Path(entry, "fedsim", "report") for entry in sys.path)]
    for file in (folder / name for folder in folders if (folder / name).exists()):
        return file.read_text(encoding="utf-8")
    raise RunError(f"The report needs {name}. Install fedsim in the environment that runs the app.")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _update(row: AttackResult) -> dict[str, object]:
    """What the script needs to show one attack's records."""

    def sureness(index: int | None) -> str:
        if index is None or row.kind != "text":
            return ""
        if row.outcome.certified and row.outcome.certified[index]:
            return "certified"
        return f"confidence {row.outcome.confidence[index]:.2f}" if row.outcome.confidence else ""

    ranked = sorted(
        row.evidence.records if row.evidence else (),
        key=lambda each: (-sum(found for *_, found in each.entities), -(each.rougeL or 0)),
    )
    return {
        "client": row.client,
        "attack": wording.attack_name(row),
        "round": str(row.round),
        "setting": row.setting,
        "tokens": row.outcome.texts[0] if row.kind == "tokens" else None,
        "records": [
            [
                record.truth,
                record.entities,
                record.recovered,
                record.marks,
                sureness(record.index),
                record.rewritten,
            ]
            for record in ranked
        ]
        or [[None, [], text, [], sureness(place)] for place, text in enumerate(row.outcome.texts)],
    }
