"""The defenses to try on a user's job: the shipped ladder, and the config's own plug-ins."""

from collections.abc import Sequence
from pathlib import Path

from fedsim.base.options import Options
from fedsim.base.plugins import experiment, is_shipped, short_name
from fedsim.config.loading import read_settings
from fedsim.config.schema import Config, PluginEntry
from fedsim.defense.base import Masking, Strength, Tuning
from fedsim.defense.loading import load_defense
from fedsim.study.grid import strength_at

_PLUG_IN_STRENGTHS = 7


class Rung(Options):
    defenses: tuple[PluginEntry, ...]
    # The option of the last defense that is swept, and its values from the weakest to the strongest.
    option: str | None = None
    values: tuple[int | float, ...] = ()
    lr_factor: float = 1
    # What the config runs already, and every setting keeps: first its tunings, and last its masking.
    before: tuple[PluginEntry, ...] = ()
    after: tuple[PluginEntry, ...] = ()

    @property
    def name(self) -> str:
        return stack_name([*self.before, *self.defenses, *self.after])

    @property
    def settings(self) -> int:
        return len(self.values) or 1

    def strength(self, place: int) -> str:
        return f"{self.option}={self.values[place]:g}" if self.option else ""

    def stack(self, place: int) -> tuple[PluginEntry, ...]:
        *first, last = self.defenses
        if self.option:
            last = PluginEntry(name=last.name, **{**last.options, self.option: self.values[place]})
        return *self.before, *first, last, *self.after


def stack_name(stack: Sequence[PluginEntry]) -> str:
    return " + ".join(short_name(entry.name) for entry in stack)


def ladder_for(config: Config) -> list[Rung]:
    own = [*config.defenses, *(each for client in config.clients.values() for each in client.defenses or ())]
    plug_ins = {entry.name: entry for entry in own if not is_shipped("defense", entry.name)}
    before, after = (
        tuple(entry for entry in config.defenses if isinstance(load_defense(entry), kind))
        for kind in (Tuning, Masking)
    )
    kept = {entry.name for entry in (*before, *after)}
    file = Path(experiment("studies").load().__file__).parent / "recommend" / "ladder.yaml"
    rungs: dict[str, Rung] = {}
    for rung in (
        *map(_of_a_plug_in, plug_ins.values()),
        *map(Rung.model_validate, read_settings(file)["rungs"]),
    ):
        if kept.isdisjoint(entry.name for entry in rung.defenses):
            rungs.setdefault(rung.name, rung.model_copy(update={"before": before, "after": after}))
    return list(rungs.values())


def _of_a_plug_in(entry: PluginEntry) -> Rung:
    strength = getattr(load_defense(entry), "strength", None)
    if not isinstance(strength, Strength):
        return Rung(defenses=(entry,))
    values = (strength_at(strength, step / (_PLUG_IN_STRENGTHS - 1)) for step in range(_PLUG_IN_STRENGTHS))
    return Rung(defenses=(entry,), option=strength.option, values=tuple(dict.fromkeys(values)))
