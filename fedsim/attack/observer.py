"""Who is looking, and so which changes of the weights an attack is shown."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fedsim.base.errors import InputError
from fedsim.base.tensors import Tensors
from fedsim.config.schema import PluginEntry
from fedsim.store import captures
from fedsim.store.attack_result import SERVER
from fedsim.store.captures import Capture


@dataclass(frozen=True)
class Change:
    """One change of the weights. Its tensors are read only when they are asked for."""

    # Whose records made it, in which round, and with which public settings.
    capture: Capture
    # The trained tensors before it, and the gradients or weights after it.
    before: Callable[[], Tensors]
    after: Callable[[], Tensors]
    # Those of the client that is tested, where the capture is of several and does not name them.
    client_defenses: tuple[PluginEntry, ...] = ()


class Observer(Protocol):
    # Stored with each result. A client gets a decision for each observer.
    name: str
    # What follows an attack's name in reconstructions/. Empty for the server's whole captures.
    label: str

    def changes(self, folder: Path, run_id: str | None) -> list[Change]:
        """What this observer sees of a run's captures/."""


class Server:
    """It sees each reply as it arrived, or their mean under secure aggregation."""

    name, label = SERVER, ""

    def changes(self, folder: Path, run_id: str | None) -> list[Change]:
        stored = {file: captures.load_capture(file, run_id) for file in captures.list_captures(folder)}
        return [
            Change(
                capture, functools.partial(_sent, folder, capture), functools.partial(_reply, file, capture)
            )
            for file, capture in stored.items()
        ]


def _sent(folder: Path, capture: Capture) -> Tensors:
    stored = captures.read_sound(folder / captures.WEIGHTS_FOLDER / capture.weights)
    return {name: stored[name].float() for name in capture.tensors}


def _reply(file: Path, capture: Capture) -> Tensors:
    stored = captures.read_reply(file)
    if missing := set(capture.tensors) - set(stored):
        raise InputError(f"{captures.reply_file(file)} lacks {min(missing)}: it is not this capture's.")
    return {name: stored[name] for name in capture.tensors}
