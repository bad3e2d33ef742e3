"""The runs that a study is made of."""

import copy
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fedsim.base.plugins import short_name
from fedsim.config.loading import anchored, load_config
from fedsim.config.overrides import assign
from fedsim.config.schema import Config, PluginEntry
from fedsim.defense.base import Strength
from fedsim.defense.loading import load_defense
from fedsim.study.loading import LoadedStudy

NO_DEFENSE = "none"
_NO_AUDIT: list[tuple[str, object]] = [("attacks", []), ("capture.rounds", [])]


@dataclass(frozen=True)
class Cell:
    """One setting, which is run once for each seed."""

    labels: dict[str, str]
    overrides: list[tuple[str, object]]
    defenses: tuple[PluginEntry, ...] = ()
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # How far along its range a swept defense is, from 0 to 1.
    place: float = 0.0
    # Config keys that a search chose. They override the command line.
    searched: Sequence[tuple[str, object]] = ()
    audited: bool = True

    @property
    def title(self) -> str:
        return ", ".join(
            f"{axis} {label}" if label[:1].isdigit() else label
            for axis, label in self.labels.items()
            if label
        )

    def folder_name(self, seed: int) -> str:
        words = re.sub(r"[^\w.=]+", "-", self.title).strip("-.")[:50]
        digest = hashlib.sha256(json.dumps(self.labels).encode()).hexdigest()[:6]
        return f"{words or 'run'}-{digest}-s{seed}"

    def config(self, loaded: LoadedStudy, seed: int) -> Config:
        # A study has its undefended setting, so a control would only repeat that.
        settings: dict[str, object] = {"control": False, "observers": ["server"]}
        for key, value in copy.deepcopy([*loaded.study.config.items(), *self.overrides]):
            assign(settings, key, value)
        settings = anchored({**settings, "seed": seed, "private_seed": seed}, loaded.folder)
        config = load_config(settings, copy.deepcopy([*loaded.overrides, *self.searched]))
        return config.model_copy(update={"defenses": (*config.defenses, *self.defenses)})

    def unaudited(self) -> "Cell":
        """The same setting without captures or attacks, for a search that needs only its utility."""
        labels = {**self.labels, "audit": "no audit"}
        return replace(self, labels=labels, searched=[*self.searched, *_NO_AUDIT], audited=False)

    def at_rate(self, key: str, lr: float) -> "Cell":
        return replace(self, labels={**self.labels, "lr": f"{lr:g}"}, searched=[*self.searched, (key, lr)])

    def open_strength(self) -> Strength | None:
        """The last defense's strength option, unless its entry fixes the value."""
        if not self.defenses:
            return None
        entry = self.defenses[-1]
        strength = getattr(load_defense(entry), "strength", None)
        if not isinstance(strength, Strength) or strength.option in entry.options:
            return None
        return Strength(strength.option, *self.ranges.get(short_name(entry.name), strength[1:]))

    def at(self, place: float) -> "Cell":
        strength, entry = self.open_strength(), self.defenses[-1]
        assert strength
        value = strength_at(strength, place)
        labels = {**self.labels, "strength": f"{strength.option}={value:g}"}
        changed = PluginEntry(name=entry.name, **entry.options, **{strength.option: value})
        return replace(self, labels=labels, defenses=(*self.defenses[:-1], changed), place=place)


def strength_at(strength: Strength, place: float) -> float:
    """Evenly in the logarithm, or in the log-odds for a share. Whole numbers stay whole."""
    low, high = strength.weakest, strength.strongest
    if 0.5 < max(low, high) < 1 and min(low, high) > 0:
        odds = (low / (1 - low)) ** (1 - place) * (high / (1 - high)) ** place
        return round(odds / (1 + odds), 2 + max(0, math.ceil(abs(math.log10(odds)) - 0.5)))
    value = low ** (1 - place) * high**place if min(low, high) > 0 else low + place * (high - low)
    return round(value) if isinstance(low, int) and isinstance(high, int) else float(f"{value:.2g}")


def cells_of(loaded: LoadedStudy) -> Iterator[list[Cell]]:
    """For each point of the axes: the undefended cell, and then one for each defense."""
    study = loaded.study
    for point in itertools.product(*(axis.items() for axis in study.axes.values())):
        labels = {axis: label for axis, (label, _) in zip(study.axes, point, strict=True)}
        overrides = [pair for _, changes in point for pair in changes.items()]
        arms = {NO_DEFENSE: (), **{stack_name(stack): stack for stack in study.defenses}}
        yield [
            Cell({**labels, **({"defense": name} if study.defenses else {})}, overrides, stack, study.ranges)
            for name, stack in arms.items()
        ]


def stack_name(stack: Sequence[PluginEntry]) -> str:
    def one(entry: PluginEntry) -> str:
        options = ", ".join(f"{key}={value}" for key, value in entry.options.items())
        return short_name(entry.name) + (f" ({options})" if options else "")

    return " + ".join(map(one, stack)) or NO_DEFENSE
