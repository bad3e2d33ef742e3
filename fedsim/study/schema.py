"""Every key of a study's file. docs/studies.md describes them."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedsim.base.errors import suggest
from fedsim.base.options import Options
from fedsim.config.schema import PluginEntry, Seed
from fedsim.store.evidence import ALL_METRICS

_RESERVED = ("defense", "strength", "attack", "client", "round", "utility", "batches", "verdict", "remarks")

Label = Annotated[str, BeforeValidator(str)]
# Config keys, which may be dotted.
Overrides = dict[str, object]
Axis = Annotated[dict[Label, Overrides], Field(min_length=1)]
# One defense, or several that run together.
Stack = Annotated[
    tuple[PluginEntry, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
]


class Published(Options):
    source: str
    # Each row has the labels that it stands for, and a figure for each of some metrics.
    rows: tuple[dict[str, str | int | float], ...]


class PlotSettings(Options):
    # An axis, `client`, `round`, `defense`, or `utility` for a trade-off.
    x: str
    y: str = "rougeL"


class Study(Options):
    title: str = Field(min_length=1)
    question: str = ""
    # How this scale falls short of the full protocol.
    reductions: str = ""
    config: Overrides = Field(default_factory=dict)
    axes: dict[str, Axis] = Field(default_factory=dict)
    # Compared with each other, and with no defense.
    defenses: tuple[Stack, ...] = ()
    # How many strengths to try for a defense whose entry leaves its strength open.
    sweep: int = Field(0, ge=0)
    # By defense: the weakest and the strongest setting, in place of its own.
    ranges: dict[str, tuple[int | float, int | float]] = Field(default_factory=dict)
    # Instead of spreading them evenly, search for the strongest that keeps this share of the utility.
    keep_utility: float | None = Field(None, gt=0, lt=1)
    # Whether the strengths that this search rejects are attacked too, or only trained once.
    attack_search: bool = True
    # Whether each defense, and none, gets the learning rate that is best for it.
    tune_lr: bool = False
    # Utilities, out of 100, at which the swept defenses are compared between the strengths that were run.
    at_utility: tuple[Annotated[float, Field(gt=1, lt=100)], ...] = ()
    seeds: tuple[Seed, ...] = Field((0,), min_length=1)
    split_by: tuple[Literal["client", "round"], ...] = ()
    metrics: tuple[str, ...] = Field(("rouge1", "rougeL", "nerr"), min_length=1)
    plots: tuple[PlotSettings, ...] = ()
    published: Published | None = None
    keep_captures: bool = True
    # For a study without federations: the class that makes its table and plots, and that class's options.
    experiment: str | None = Field(None, pattern=":")
    settings: dict[str, object] = Field(default_factory=dict)

    @field_validator("metrics")
    @classmethod
    def _are_scores(cls, metrics: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [name for name in metrics if name not in ALL_METRICS]:
            raise ValueError(f"there is no score '{unknown[0]}'. {suggest(unknown[0], ALL_METRICS)}")
        return metrics

    @field_validator("axes")
    @classmethod
    def _have_free_names(cls, axes: dict[str, Axis]) -> dict[str, Axis]:
        if taken := [name for name in axes if name in _RESERVED]:
            raise ValueError(f"'{taken[0]}' names a column of every table. Give the axis another name.")
        return axes

    @field_validator("seeds")
    @classmethod
    def _differ(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed that is listed twice would narrow the intervals with nothing new.")
        return seeds

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        places = [*self.axes, *self.split_by, "defense", "utility"]
        for plot in self.plots:
            if plot.x not in places or plot.y not in self.metrics:
                raise ValueError(f"a plot takes its x from {', '.join(places)}, and its y from `metrics`.")
        if self.keep_utility and not self.sweep:
            raise ValueError("keep_utility needs `sweep`, the number of strengths that the search may try.")
        if self.at_utility and (self.sweep < 2 or self.keep_utility):
            raise ValueError("at_utility needs a `sweep` of 2 or more, and no `keep_utility`.")
        if (self.tune_lr or not self.attack_search) and (taken := {"lr", "audit"} & self.axes.keys()):
            raise ValueError(f"the search labels its runs by '{min(taken)}'. Give the axis another name.")
        return self
