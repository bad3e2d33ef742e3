"""A table as CSV, Markdown and LaTeX. Cells are escaped for each format."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

from fedsim.base.terminal import printable

Table = Sequence[Sequence[str]]
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "–": "--"},
    # At the start of a row, these would be read as a part of the line break before it.
    **{"[": "{[}", "]": "{]}", "*": "{*}"},
}


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return float(f"{value:.6g}") if isinstance(value, float) else value
        text = _one_line(value)
        # A spreadsheet would take it for a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    text, headings = io.StringIO(), list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([map(cell, headings), *([cell(row.get(key)) for key in headings] for row in rows)])
    return text.getvalue()


def as_markdown(headings: Sequence[str], rows: Table, caption: str) -> str:
    def text(cell: str) -> str:
        # An underscore within a word, and a bracket that no link follows, mean nothing.
        return re.sub(r"[\\`*<>|&~$!#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])", r"\\\g<0>", _one_line(cell))

    lines = [map(text, headings), ["---"] * len(headings), *(map(text, row) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{text(caption)}\n"


def as_latex(headings: Sequence[str], rows: Table, caption: str) -> str:
    def text(cell: str) -> str:
        return "".join(_LATEX.get(char, char) for char in _one_line(cell))

    head, *body = (" & ".join(map(text, line)) + r" \\" for line in (headings, *rows))
    opening = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{text(caption)}}}",
        rf"\begin{{tabular}}{{{'l' * len(headings)}}}",
    ]
    return "\n".join(
        [*opening, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}", ""]
    )
