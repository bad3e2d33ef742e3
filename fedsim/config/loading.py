"""From a file and overrides to a checked config whose paths are absolute."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedsim.base.errors import InputError, suggest
from fedsim.base.options import Options
from fedsim.base.plugins import Kind, anchor_reference, find
from fedsim.config.overrides import assign
from fedsim.config.schema import DEFAULT_ATTACKS, DEFAULT_CLIENTS, ClientEntry, Config, PluginEntry
from fedsim.config.validation import validate
from fedsim.config.yaml_text import parse_yaml
from fedsim.data.text import read_text

ConfigSource = str | Path | Mapping[str, object] | None
MAX_CONFIG_BYTES = 1 << 20


def load_config(source: ConfigSource = None, overrides: Iterable[tuple[str, object]] = ()) -> Config:
    """Paths in a file are relative to that file; all others are relative to the working folder."""
    if isinstance(source, str | Path):
        path = Path(source).expanduser().absolute()
        settings = anchored(read_settings(path), path.parent)
    else:
        settings = copy.deepcopy(dict(source or {}))
    for key, value in overrides:
        # A key such as attacks.1.steps changes a part of the default.
        for name, default in (("clients", DEFAULT_CLIENTS), ("attacks", DEFAULT_ATTACKS)):
            if key.startswith(f"{name}."):
                settings.setdefault(name, copy.deepcopy(default))
        assign(settings, key, value)
    return validate(Config, _with_defenses_defaults(anchored(settings, Path.cwd())))


def _with_defenses_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The user's keys hold over a defense's `run_defaults`, and an earlier defense's over a later one's."""
    settings, entries = given, given.get("defenses")
    for entry in entries if isinstance(entries, list) else ():
        try:
            listed = validate(PluginEntry, entry)
            kind = find("defense", listed.name, Options)
            defense = validate(kind, listed.options) if hasattr(kind, "run_defaults") else None
        except InputError:
            # Validation or planning names the fault.
            continue
        settings = _filled(settings, defense.run_defaults(given) if defense else {})
    return settings


def _filled(settings: dict[str, Any], defaults: Mapping[str, object]) -> dict[str, Any]:
    filled = {**defaults, **settings}
    for key, default in defaults.items():
        if isinstance(default, Mapping) and isinstance(settings.get(key), dict):
            filled[key] = _filled(settings[key], default)
    return filled


def read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        nearby = [other.name for other in path.parent.glob("*.y*ml")]
        hint = suggest(path.name, nearby) if nearby else "Check the path, or leave it out for the defaults."
        raise InputError(f"There is no config file {path}. {hint}")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a config. Data files go under `clients`.")
    settings = parse_yaml(read_text(path), str(path))
    if not isinstance(settings, dict | None):
        raise InputError(f"{path} must hold `key: value` lines, such as `batch_size: 8`.")
    return settings or {}


def anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Values of the wrong shape pass through, for validation to report with all other faults."""
    settings = dict(settings)
    model = settings.get("model")
    if isinstance(model, str | Path) and str(model):
        local = folder / Path(model).expanduser()
        if local.is_dir() or str(model).startswith((".", "~", "/")):
            settings["model"] = str(local.resolve())
    if isinstance(settings.get("privacy_ledger"), str | Path):
        settings["privacy_ledger"] = str(folder / Path(settings["privacy_ledger"]).expanduser())
    if "attacks" in settings:
        settings["attacks"] = anchored_plugins(settings["attacks"], folder, "attack")
    if "defenses" in settings:
        settings["defenses"] = anchored_plugins(settings["defenses"], folder)
    if isinstance(settings.get("clients"), dict):
        settings["clients"] = {
            name: _anchored_client(entry, folder) for name, entry in settings["clients"].items()
        }
    return settings


def _anchored_client(entry: object, folder: Path) -> Any:
    entry = {"path": str(entry)} if isinstance(entry, str | Path) else entry
    if not isinstance(entry, dict):
        return entry
    entry = dict(entry)
    if isinstance(entry.get("path"), str | Path) and str(entry["path"]):
        entry["path"] = validate(ClientEntry, str(entry["path"]), "clients").relative_to(folder).path
    if "defenses" in entry:
        entry["defenses"] = anchored_plugins(entry["defenses"], folder)
    return entry


def anchored_plugins(entries: object, folder: Path, kind: Kind = "defense") -> object:
    if not isinstance(entries, list | tuple):
        return entries
    anchored = []
    for entry in entries:
        entry = {"name": entry} if isinstance(entry, str) else entry
        if isinstance(entry, dict) and isinstance(entry.get("name"), str):
            entry = {**entry, "name": anchor_reference(entry["name"], folder)}
            for option in _file_options(kind, entry):
                source = _anchored_client(entry[option], folder)
                entry[option] = source["path"] if isinstance(entry[option], str) else source
        anchored.append(entry)
    return anchored


def _file_options(kind: Kind, entry: dict[str, Any]) -> list[str]:
    """The options that name files. The plug-in is loaded only if an option could be one."""
    texts = [
        option
        for option, value in entry.items()
        if option != "name" and value and isinstance(value, str | dict)
    ]
    try:
        declared = getattr(find(kind, entry["name"], Options), "file_options", ()) if texts else ()
    except InputError:
        # Planning names the fault.
        return []
    return [option for option in texts if option in declared]
