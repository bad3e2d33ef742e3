"""From config entries to mods."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from fedsim.base.errors import InputError, suggest
from fedsim.base.plugins import find
from fedsim.config.schema import PluginEntry
from fedsim.config.validation import validate
from fedsim.defense.base import Defense, Tuning, hook_fault

# A Defense, or a plain Flower mod.
Mod = Callable[..., Any]


def load_defense(entry: PluginEntry) -> Mod:
    found = find("defense", entry.name, Defense)
    where = f"The defense '{entry.name}'"
    if inspect.isclass(found) and issubclass(found, Defense):
        defense = validate(found, entry.options, where)
        if fault := hook_fault(defense):
            raise InputError(f"{where} cannot run: {fault}")
        return defense
    if inspect.isclass(found):
        found = _build_plain_mod(found, entry.options, where)
    elif entry.options:
        raise InputError(f"{where} is a function and takes no options, but got {', '.join(entry.options)}.")
    try:
        inspect.signature(found).bind("message", "context", "call_next")
    except (TypeError, ValueError):
        raise InputError(
            f"{where} is neither a subclass of fedsim.Defense nor a Flower mod, "
            "which takes (message, context, call_next)."
        ) from None
    return found


def _build_plain_mod(kind: type, options: dict[str, Any], where: str) -> Any:
    try:
        return kind(**options)
    except (TypeError, ValueError) as error:
        known = inspect.signature(kind).parameters
        hints = [suggest(option, known) for option in options if option not in known]
        raise InputError(" ".join([f"{where}: {error}.", *hints[:1]])) from error


def spelt_out(entry: PluginEntry, mod: Mod) -> PluginEntry:
    """The entry with its defaults filled in, so that it means the same in any later release."""
    if not isinstance(mod, Defense):
        return entry
    return PluginEntry(name=entry.name, **mod.model_dump(mode="json", by_alias=True))


def load_tunings(entries: Sequence[PluginEntry]) -> list[Tuning]:
    return [mod for mod in map(load_defense, entries) if isinstance(mod, Tuning)]
