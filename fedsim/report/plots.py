"""Drawing a plot as SVG or PDF."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal, cast

from fedsim.base.terminal import printable
from fedsim.store.plots import Plot, Series

_MARKERS, _DASHES, _HATCHES = "osD^vP*X", ("-", "--", "-.", ":"), ("", "//", "..", "xx", "\\\\", "++")
_MOST_MARKERS = 15
# The legend's width, and what an entry needs beside its label.
_LEGEND_CHARACTERS, _HANDLE_CHARACTERS = 78, 8
_STYLE: Any = {
    # A label is the user's text, in which $ is a dollar sign.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedsim",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    front: list[tuple[float, float]] = []
    for x, y in sorted(points, key=lambda point: (-point[0], point[1])):
        if not front or y < front[-1][1]:
            front.append((x, y))
    return front


def draw(plot: Plot, kind: Literal["svg", "pdf"]) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        figure = Figure(figsize=(6.4, 3.8), layout="constrained")
        axes = figure.subplots()
        named = any(isinstance(x, str) for series in plot.series for x in series.x)
        handles = _bars(axes, plot) if named else _lines(axes, plot)
        labels = [printable(series.label) for series in plot.series]
        if plot.pareto:
            points = [
                (cast(float, x), y)
                for series in plot.series
                if not series.reference
                for x, y in zip(series.x, series.y, strict=True)
            ]
            front = zip(*pareto_front(points), strict=True)
            handles += axes.plot(
                *front, color="0.75", linewidth=7, marker="o", markersize=13, zorder=0, drawstyle="steps-post"
            )
            labels.append("Pareto front")
        axes.set(xlabel=printable(plot.x_label), ylabel=printable(plot.y_label))
        axes.set_title(printable(plot.title), wrap=False, fontsize=10)
        columns = max(1, min(3, _LEGEND_CHARACTERS // (max(map(len, labels)) + _HANDLE_CHARACTERS)))
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
        figure.set_figheight(3.6 + 0.2 * math.ceil(len(labels) / columns))
        file = io.BytesIO()
        figure.savefig(file, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None})
    return file.getvalue()


def _error_bars(plot: Plot, series: Series) -> Sequence[float] | Sequence[Sequence[float]] | None:
    if series.margins is None or plot.y_top is None:
        return series.margins
    points = list(zip(series.y, series.margins, strict=True))
    return [min(margin, y) for y, margin in points], [
        max(0, min(margin, plot.y_top - y)) for y, margin in points
    ]


def _lines(axes: Any, plot: Plot) -> list[Any]:
    from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

    handles = []
    for index, series in enumerate(plot.series):
        style = {"color": "0.4", "linestyle": ":"} if series.reference else {"linestyle": _DASHES[index % 3]}
        marker = _MARKERS[index % len(_MARKERS)] if not series.reference else "_"
        handles.append(
            axes.errorbar(
                series.x,
                series.y,
                _error_bars(plot, series),
                marker=marker if len(series.x) <= _MOST_MARKERS else "",
                capsize=2,
                elinewidth=0.7,
                **style,
            )
        )
    for axis, is_log, set_scale in (
        (axes.xaxis, plot.log_x, axes.set_xscale),
        (axes.yaxis, plot.log_y, axes.set_yscale),
    ):
        if is_log:
            set_scale("log")
            # The default labels are math text.
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
    if not plot.log_x and all(float(x).is_integer() for series in plot.series for x in series.x):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if plot.log_x and len(ticks := sorted({cast(float, x) for series in plot.series for x in series.x})) <= 8:
        axes.set_xticks(ticks, [f"{tick:.3g}" if tick < 1000 else f"{tick:,.0f}" for tick in ticks])
    return handles


def _bars(axes: Any, plot: Plot) -> list[Any]:
    names, width = list(dict.fromkeys(x for series in plot.series for x in series.x)), 0.8 / len(plot.series)
    handles = []
    for index, series in enumerate(plot.series):
        places = [names.index(x) - 0.4 + width * (index + 0.5) for x in series.x]
        style = {"color": "0.75"} if series.reference else {"hatch": _HATCHES[index % len(_HATCHES)]}
        handles.append(
            axes.bar(places, series.y, width, yerr=_error_bars(plot, series), edgecolor="white", **style)
        )
    axes.set_xticks(range(len(names)), [printable(str(name)) for name in names])
    axes.set_ylim(bottom=0)
    return handles
