"""From config entries to attacks."""

import inspect
from typing import NamedTuple

from fedsim.attack.base import Attack
from fedsim.base.errors import InputError
from fedsim.base.plugins import find
from fedsim.config.schema import PluginEntry
from fedsim.config.validation import validate


class PlannedAttack(NamedTuple):
    entry: PluginEntry
    attack: Attack
    caveats: list[str]


def load_attack(entry: PluginEntry) -> Attack:
    found = find("attack", entry.name, Attack)
    if not (inspect.isclass(found) and issubclass(found, Attack)):
        raise InputError(f"The attack '{entry.name}' is not a subclass of fedsim.Attack.")
    return validate(found, entry.options, f"The attack '{entry.name}'")
