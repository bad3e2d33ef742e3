"""Plots as plain data, so that results.json can hold them."""

from fedsim.base.options import Options


class Series(Options):
    label: str
    # Names give a bar chart.
    x: list[float] | list[str]
    y: list[float]
    margins: list[float] | None = None
    # Drawn in grey and without markers, as a yardstick.
    reference: bool = False


class Plot(Options):
    name: str
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    log_x: bool = False
    log_y: bool = False
    # Marks the points that no other beats with both a higher x and a lower y.
    pareto: bool = False
    # For a score with a scale from 0: where that ends, and so its error bars.
    y_top: float | None = None
