"""The config and the files that a run started from, so that it goes on only with the same ones."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedsim.base.errors import InputError
from fedsim.base.files import FORMAT, read_json, write_json, write_text
from fedsim.config.loading import load_config
from fedsim.config.schema import Config
from fedsim.config.yaml_text import dump_yaml
from fedsim.data.formats.folder import CLUTTER
from fedsim.defense.stacking import load_stack
from fedsim.store.folder import RunFolder

# These say where and how patiently a run goes, and change none of its results.
_FREE_KEYS = ("runtime", "ray.", "server.timeout", "offline")
_STAMP = f"# fedsim format {FORMAT}\n"


def config_as_data(config: Config) -> dict[str, Any]:
    """With the shared defenses' defaults filled in, so that it means the same in any later release."""
    clients = {
        name: entry.model_dump(mode="json", exclude_defaults=True) for name, entry in config.clients.items()
    }
    defenses = [listed.entry.model_dump(mode="json") for listed in load_stack(config.defenses)]
    return {**config.model_dump(mode="json"), "clients": clients, "defenses": defenses}


def record_start(folder: RunFolder, config: Config) -> None:
    write_json(folder.sources, {"digests": _digests(config)})
    write_text(folder.config, _STAMP + dump_yaml(config_as_data(config)))


def require_same_sources(folder: RunFolder, config: Config) -> None:
    """A file that has gone does no harm, since the run keeps its own copy of the records."""
    stored, now = read_json(folder.sources)["digests"] if folder.sources.exists() else {}, _digests(config)
    if changed := [file for file in stored if now.get(file, stored[file]) != stored[file]]:
        raise InputError(f"{changed[0]} has changed since the run in {folder.path} began. Start a new run.")


def _digests(config: Config) -> dict[str, str]:
    """Digests of the data and the defenses' files. An attack's file may be mended after a crash."""
    defenses = [
        *config.defenses,
        *(defense for entry in config.clients.values() for defense in entry.defenses or ()),
    ]
    names = [
        *(entry.path for entry in config.clients.values()),
        *filter(lambda name: name.endswith(".py"), (each.name.rpartition(":")[0] for each in defenses)),
    ]
    return {name: _digest(Path(name)) for name in dict.fromkeys(names) if os.path.exists(name)}  # noqa: PTH110


def _digest(path: Path) -> str:
    if path.is_dir():
        names = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
        kept = (name for name in names if not any(map(CLUTTER.fullmatch, name.parts)))
        return hashlib.sha256(
            repr([(name.parts, _digest(path / name)) for name in kept]).encode()
        ).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def binding_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """The dotted keys that may not change on resuming, with their values."""
    return {key: value for key, value in _flat(settings) if not key.startswith(_FREE_KEYS)}


def require_same_config(folder: RunFolder, config: Config) -> None:
    stored, given = (binding_keys(config_as_data(each)) for each in (load_config(folder.config), config))
    if not folder.config.read_bytes().startswith(_STAMP.encode()):
        stored |= {key: given[key] for key in _former_defaults(stored, given, config.model_fields_set)}
    if changed := sorted(key for key in {*stored, *given} if stored.get(key) != given.get(key)):
        raise InputError(
            f"The run in {folder.path} was started with another {', '.join(changed[:5])}. Leave the config "
            "out to resume it as it was, or choose another --out."
        )


def _former_defaults(stored: dict[str, Any], given: dict[str, Any], chosen: set[str]) -> Iterable[str]:
    """The keys that differ only because a run of an earlier format stored the defaults of its release."""
    names = [[entry["name"] for entry in each["attacks"]] for each in (stored, given)]
    if "attacks" not in chosen and names[0] in (names[1], names[1][:2]):
        yield "attacks"
    if "capture" not in chosen and stored["capture.rounds"] == [1]:
        yield "capture.rounds"
    if "private_seed" not in chosen and stored["private_seed"] == 0:
        yield "private_seed"
    if given["defenses"] == [
        {**entry, "delta": None} if entry.get("delta") == 1e-5 else entry for entry in stored["defenses"]
    ]:
        yield "defenses"


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, object]]:
    for key, value in settings.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
