"""The `bounds` study: the tensor attack's error beside the exact lower bound, on two-layer networks."""

import contextlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, field_validator

from attacks._tensor.moments import row_span, tensor_attack
from attacks._tensor.network import ACTIVATIONS, Problem, error_up_to_order
from fedsim import InputError, NotApplicable
from fedsim.base.errors import suggest
from fedsim.base.files import read_json, write_json
from fedsim.base.options import Options
from fedsim.config.schema import Count
from fedsim.display.progress import progress_bars
from fedsim.fisher.bounds import cramer_rao, fisher_information, jacobian
from fedsim.store.plots import Plot, Series
from fedsim.study.summary import Summary

_LOCAL_RATE = 1e-6
# A row of table.csv.
Figure = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    width: int
    dimension: int
    batch: int
    noise: float
    activation: str = "cubic"
    # One in this many entries is kept: at random, or the largest.
    dropout: float = 1
    pruning: float = 1
    # The norm that each record's gradient is clipped to. 0: none.
    clip: float = 0
    steps: int = 1


# What each sweep changes, and the log-log slopes that theory gives for the attack and the bound.
SWEEPS: dict[str, tuple[str, float | None, float | None]] = {
    "width": ("Width", -0.5, -0.5),
    "dimension": ("Dimension", 0.5, 0.5),
    "batch": ("Batch size", None, 0.0),
    "noise": ("Noise", None, 1.0),
    "clip": ("DP-SGD's clipping norm, at fixed noise", None, -1.0),
    "dropout": ("Gradient dropout, 1 / share kept", 0.5, 0.5),
    "pruning": ("Pruning, 1 / share kept", None, None),
    "steps": ("Local steps", None, 0.0),
}


class TwoLayer(Options):
    trials: Count = 20
    width: Count = 16_000
    dimension: Count = 16
    batch: Count = 2
    noise: float = Field(0.1, gt=0)
    sweeps: dict[str, list[float]] = Field(min_length=1)
    activations: list[str] = Field(default_factory=list)

    @field_validator("sweeps")
    @classmethod
    def _can_be_fitted(cls, sweeps: dict[str, list[float]]) -> dict[str, list[float]]:
        for name, values in sweeps.items():
            if name not in SWEEPS:
                raise ValueError(f"there is no sweep '{name}'. {suggest(name, SWEEPS)}")
            least = 0 if name in ("noise", "clip") else 1
            if len(set(values)) < 2 or min(values) < least or min(values) <= 0:
                raise ValueError(f"{name} needs two values or more, {'from 1 up' if least else 'above 0'}.")
        return sweeps

    @field_validator("activations")
    @classmethod
    def _are_known(cls, names: list[str]) -> list[str]:
        if unknown := [name for name in names if name not in ACTIVATIONS]:
            raise ValueError(f"there is no activation '{unknown[0]}'. {suggest(unknown[0], ACTIVATIONS)}")
        return names

    def cost(self) -> str:
        points = sum(map(len, self.sweeps.values())) + len(self.activations)
        return (
            f"{points} settings of {self.trials} trials, each trial well under a second, and no federation."
        )

    def run(self, state: Path) -> Summary:
        base, file = Setting(self.width, self.dimension, self.batch, self.noise), state / "points.json"
        done = read_json(file) if file.exists() else {}
        points: list[tuple[str, Any]] = [
            (name, value) for name, values in self.sweeps.items() for value in values
        ]
        points += [("activation", name) for name in self.activations]
        with progress_bars() as track:
            report = track("trials")
            for count, (name, value) in enumerate(points, 1):
                if f"{name} {value}" not in done:
                    setting: Any = int(value) if name in ("width", "dimension", "batch", "steps") else value
                    done[f"{name} {value}"] = _medians(replace(base, **{name: setting}), self.trials)
                    write_json(file, done)
                report(count, len(points))
        return self._summary(
            [{"sweep": name, "value": value, **done[f"{name} {value}"]} for name, value in points]
        )

    def _summary(self, figures: list[Figure]) -> Summary:
        rows, plots = [], []
        for name, values in self.sweeps.items():
            row, plot = _fit(name, values, [figure for figure in figures if figure["sweep"] == name])
            rows.append(row)
            plots.append(plot)
        rows += [_activation_row(figure) for figure in figures if figure["sweep"] == "activation"]
        beaten = sum(each["attack"] < each["bound"] for each in figures if each["attack"] and each["bound"])
        slopes = ("Slope", "Predicted")
        return Summary(
            answer=f"The attack's error lies below the lower bound in {beaten} of {len(figures)} settings.",
            headings=["What varies", "Values", "Attack's error", *slopes, "Lower bound", *slopes],
            rows=rows,
            figures=figures,
            caption=(
                f"Medians of {self.trials} trials: the root mean square error of a unit input, and the exact"
                " Cramér-Rao bound on it. Slopes are log-log fits. Unless it varies, the width is"
                f" {self.width:,}, the dimension {self.dimension}, the batch {self.batch}, the noise"
                f" {self.noise:g} and the activation z² + z³."
            ),
            plots=plots,
        )


def _fit(name: str, values: list[float], figures: list[Figure]) -> tuple[list[str], Plot]:
    """A sweep's row and plot. Its fitted slopes are added to `figures`."""
    label, *predicted = SWEEPS[name]
    row, series = [label, f"{values[0]:g} to {values[-1]:g}"], []
    for kind, theory in zip(("attack", "bound"), predicted, strict=True):
        measured = [figure[kind] for figure in figures]
        slope = float(np.polyfit(np.log(values), np.log(measured), 1)[0])
        expected = "–" if theory is None else f"{theory:g}"
        row += [f"{measured[0]:.3g} to {measured[-1]:.3g}", f"{slope:.2f}", expected]
        series.append(Series(label=f"{kind}: slope {slope:.2f}, predicted {expected}", x=values, y=measured))
        for figure in figures:
            figure |= {f"{kind}_slope": slope, f"{kind}_slope_predicted": theory}
    return row, Plot(
        name=name, title=label, x_label=label, y_label="Median error", series=series, log_x=True, log_y=True
    )


def _activation_row(figure: Figure) -> list[str]:
    error = f"only the {figure['recovers']}" if figure["attack"] is None else f"{figure['attack']:.3g}"
    bound = "singular" if figure["bound"] is None else f"{figure['bound']:.3g}"
    return ["Activation", figure["value"], error, "", "", bound, "", ""]


def _medians(setting: Setting, trials: int) -> Figure:
    kinds, errors, bounds = zip(*(_trial(setting, seed) for seed in range(trials)), strict=True)
    attack, bound = (None if None in each else statistics.median(each) for each in (errors, bounds))
    return {"recovers": kinds[0], "attack": attack, "bound": bound}


def _trial(setting: Setting, seed: int) -> tuple[str, float | None, float | None]:
    count, generator = setting.batch * setting.steps, torch.Generator().manual_seed(seed + 1_000_003)
    problem = Problem.random(setting.activation, setting.width, setting.dimension, count, seed)
    observe, kept = (
        _observer(problem, setting),
        torch.rand(setting.width, generator=generator) < 1 / setting.dropout,
    )
    clean = observe(problem.inputs)
    kept &= clean.abs() >= clean.abs().quantile(1 - 1 / setting.pruning)
    seen = (clean + setting.noise * torch.randn(setting.width, generator=generator)) * kept
    # Random dropout leaves a narrower Gaussian network. Pruning does not, so its zeros stay in.
    units = kept if setting.dropout > 1 else torch.ones_like(kept)
    span = row_span(problem.inner_gradient(), count) if setting.activation in ("tanh", "sigmoid") else None
    try:
        found = tensor_attack(problem.weights[units], seen[units], problem.activation, count, span, seed)
    except NotApplicable as reason:
        raise InputError(f"The tensor attack cannot run on {setting}, because {reason}") from reason
    information = fisher_information(jacobian(observe, problem.inputs)[kept], setting.noise)
    if found.kind != "inputs":
        with contextlib.suppress(InputError):
            return found.kind, None, (cramer_rao(information) / count) ** 0.5
        return found.kind, None, None
    return (
        found.kind,
        error_up_to_order(problem.inputs, found.vectors),
        (cramer_rao(information) / count) ** 0.5,
    )


def _observer(problem: Problem, setting: Setting) -> Callable[[torch.Tensor], torch.Tensor]:
    """The sum of the local steps' gradients, as a function of all their inputs."""

    def observe(inputs: torch.Tensor) -> torch.Tensor:
        total = torch.zeros(setting.width, dtype=inputs.dtype)
        for batch, targets in zip(
            inputs.split(setting.batch), problem.targets.split(setting.batch), strict=True
        ):
            gradients = replace(problem, targets=targets).record_gradients(
                batch, 1 / setting.width - _LOCAL_RATE * total
            )
            factors = (setting.clip / gradients.norm(dim=1, keepdim=True)).clamp(max=1) if setting.clip else 1
            total = total + (gradients * factors).sum(0)
        return total

    return observe
