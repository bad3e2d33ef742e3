"""Which defenses each client runs, and which combinations make no sense."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from fedsim.base.errors import InputError, Refusal
from fedsim.base.plugins import short_name
from fedsim.base.seeds import Secret
from fedsim.config.schema import Config, PluginEntry
from fedsim.data.records import Record
from fedsim.defense.base import Client, Defense, Masking, Tuning, overrides
from fedsim.defense.hooks import DefenseError, Defenses, configure_training
from fedsim.defense.loading import Mod, load_defense, spelt_out
from fedsim.defense.rewriting import prepare_rewriting
from fedsim.training.settings import Training

_FLOWER_DP_MODULES = ("flwr.clientapp.mod.localdp_mod", "flwr.clientapp.mod.centraldp_mods")


class Listed(NamedTuple):
    entry: PluginEntry
    mod: Mod

    @property
    def name(self) -> str:
        return short_name(self.entry.name)


def load_stack(entries: Sequence[PluginEntry]) -> list[Listed]:
    mods = [load_defense(entry) for entry in entries]
    return [Listed(spelt_out(entry, mod), mod) for entry, mod in zip(entries, mods, strict=True)]


def named(stack: Sequence[Listed]) -> Defenses:
    return [(listed.name, listed.mod) for listed in stack]


def tunings_of(stack: Sequence[Listed]) -> list[Listed]:
    return [listed for listed in stack if isinstance(listed.mod, Tuning)]


def reports_epsilon(stack: Sequence[Listed]) -> bool:
    return any(isinstance(listed.mod, Defense) and listed.mod.reports_epsilon for listed in stack)


def client_stack(config: Config, entry_name: str) -> list[Listed]:
    """A client's own list replaces the shared one, apart from those that hold for everyone."""
    shared, own_entries = load_stack(config.defenses), config.clients[entry_name].defenses
    stack = shared
    if own_entries is not None:
        client_stack = load_stack(own_entries)
        for listed in client_stack:
            if isinstance(listed.mod, Tuning | Masking) and listed.entry not in [
                listed.entry for listed in shared
            ]:
                raise InputError(
                    f"clients.{entry_name}.defenses: '{listed.name}' is a choice that all clients "
                    "share. Move it to the top-level `defenses`."
                )
        stack = [
            *tunings_of(shared),
            *(listed for listed in client_stack if not isinstance(listed.mod, Tuning | Masking)),
            *(listed for listed in shared if isinstance(listed.mod, Masking)),
        ]
    _refuse_senseless(stack, config)
    cautions(stack, config)
    return stack


def cautions(stack: Sequence[Listed], config: Config) -> list[str]:
    """The defenses' warnings. Raises InputError if one cannot work under the config."""
    found = []
    for listed in stack:
        if isinstance(listed.mod, Defense):
            try:
                warnings = [*listed.mod.check_run(config), *listed.mod.cautions()]
            except Refusal as refusal:
                raise InputError(f"The defense '{listed.name}' cannot run: {refusal}") from refusal
            found += [f"{listed.name}: {warning}" for warning in warnings]
    return found


def marking_fault(stack: Sequence[Listed], records: Sequence[Record]) -> str | None:
    """Why a defense would find nothing to remove in these records."""
    needy = (each.name for each in stack if isinstance(each.mod, Defense) and each.mod.needs_marks())
    if (name := next(needy, None)) and not any(record.marked for record in records):
        return f"nothing in its data is marked, and {name} goes by the marks. Set `sensitive` on it."
    return None


def _refuse_senseless(stack: Sequence[Listed], config: Config) -> None:
    settings = [
        listed.name
        for listed in stack
        if overrides(listed.mod, "configure") or isinstance(listed.mod, Tuning | Masking)
    ]
    for place, listed in enumerate(stack):
        later = [each.name for each in stack[place + 1 :] if changes_update(each.mod)]
        if isinstance(listed.mod, Masking) and later:
            raise InputError(f"'{later[0]}' cannot act on a masked update. List '{listed.name}' last.")
        if settings.count(listed.name) > 1:
            raise InputError(
                f"The defense '{listed.name}' is listed twice, but can hold only once. Keep one."
            )
        if getattr(listed.mod, "__module__", "") in _FLOWER_DP_MODULES and config.upload == "gradients":
            raise InputError(
                f"Flower's {listed.name} takes the reply for weights and would corrupt a gradient. "
                "Set `upload: weights`, or use the defenses clip and noise."
            )
        if listed.name == "adaptiveclipping_mod":
            raise InputError("adaptiveclipping_mod needs a server that fedsim lacks. Use fixedclipping_mod.")
        if listed.name == "fixedclipping_mod" and not config.server.central_dp:
            raise InputError("fixedclipping_mod gets its norm from the server. Set server.central_dp.")
    if config.server.central_dp and not any(listed.name == "fixedclipping_mod" for listed in stack):
        raise InputError(
            "server.central_dp relies on every client clipping. Add the defense "
            "flwr.clientapp.mod:fixedclipping_mod."
        )


def changes_update(mod: Mod) -> bool:
    return overrides(mod, "protect") or not isinstance(mod, Defense)


def try_configuring(stack: Sequence[Listed], training: Training, client: Client) -> Training:
    try:
        if client.model:
            prepare_rewriting(named(stack), client.model, Secret(secrets.randbits(256)))
        return configure_training(named(stack), training, client)
    except DefenseError as error:
        raise InputError(f"Client '{client.name}' cannot train, because {error}") from error
