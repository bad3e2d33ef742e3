"""Taking up a run folder again after a run was cut short."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedsim.config.loading import ConfigSource, config_as_data, load_config
from fedsim.config.schema import Config
from fedsim.config.yaml_text import dump_yaml
from fedsim.errors import InputError
from fedsim.store.files import FORMAT, read_json, remove_partial_files, write_json, write_text
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress, ServerPlan

# These say where and how patiently a run goes, and change none of its results.
_FREE_KEYS = ("runtime", "ray.", "server.timeout", "offline")
_OF_A_START = re.compile(
    r"config\.yaml|\.lock|state(/clients)?(/(\d+|server|footprint|sources)\.json)?|(.*/)?\.\w+\.partial(/.*)?"
)


def config_to_use(given: ConfigSource, out: Path | None, resume: bool) -> ConfigSource:
    if not resume:
        return given
    if out is None:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    if given is None and not RunFolder(out).config.exists():
        raise InputError(f"There is no run in {out} to resume. Give a config too, to start one there.")
    return RunFolder(out).config if given is None else given


def has_begun(folder: RunFolder) -> bool:
    """results.json is the last file of a run's start. A folder that got no further is emptied."""
    if folder.results.exists() and folder.config.exists():
        return True
    left = [path.relative_to(folder.path).as_posix() for path in folder.path.rglob("*")]
    stamped = not folder.config.exists() or folder.config.read_bytes().startswith(b"# fedsim format")
    if "state" in left and stamped and all(map(_OF_A_START.fullmatch, left)):
        remove_partial_files(folder.path)
        shutil.rmtree(folder.path / "state")
        folder.config.unlink(missing_ok=True)
    return False


def record_start(folder: RunFolder, config: Config) -> None:
    write_json(folder.sources, {"digests": _digests(config)})
    write_text(folder.config, f"# fedsim format {FORMAT}\n" + dump_yaml(config_as_data(config)))


def require_same_sources(folder: RunFolder, config: Config) -> None:
    """A file that has gone does no harm, since the run keeps its own copy of the records."""
    stored, now = read_json(folder.sources)["digests"] if folder.sources.exists() else {}, _digests(config)
    if changed := [file for file in stored if now.get(file, stored[file]) != stored[file]]:
        raise InputError(f"{changed[0]} has changed since the run in {folder.path} began. Start a new run.")


def _digests(config: Config) -> dict[str, str]:
    """Of the data and the defenses' files. An attack's may be mended after a crash."""
    defenses = [
        *config.defenses,
        *(each for entry in config.clients.values() for each in entry.defenses or ()),
    ]
    names = [
        *(entry.path for entry in config.clients.values()),
        *(each.name.rpartition(":")[0] for each in defenses),
    ]
    digests = {}
    for name in (name for name in dict.fromkeys(names) if os.path.isfile(name)):  # noqa: PTH113
        with Path(name).open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def require_same_config(folder: RunFolder, config: Config) -> None:
    stored, given = (dict(_flat(config_as_data(each))) for each in (load_config(folder.config), config))
    changed = sorted(key for key in {*stored, *given} if stored.get(key) != given.get(key))
    if changed := [key for key in changed if not key.startswith(_FREE_KEYS)]:
        raise InputError(
            f"The run in {folder.path} was started with another {', '.join(changed[:5])}. Leave the config "
            "out to resume it as it was, or choose another --out."
        )


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def is_trained(folder: RunFolder) -> bool:
    plan, progress = ServerPlan.load(folder.server_plan), Progress.of(folder)
    if folder.footprint.exists():
        return progress.finished
    if (len(progress.rounds), len(progress.evaluations)) != (plan.rounds, len(plan.evaluate_rounds)):
        raise InputError(f"{folder.path} holds no state of the server to go on from. Start the run anew.")
    return True


def roll_back(folder: RunFolder, timeout: float | None) -> int:
    """Drop what an unfinished round left. Returns the number of finished rounds."""
    progress = Progress.of(folder)
    remove_partial_files(folder.path)
    for file in [*folder.captures.glob("*.json"), *folder.captures.glob("*.safetensors")]:
        if f"{file.stem}.json" not in progress.captures:
            file.unlink()
    progress.model_copy(update={"error": None}).save(folder.progress)
    if timeout:
        ServerPlan.load(folder.server_plan).model_copy(update={"timeout": timeout}).save(folder.server_plan)
    return len(progress.rounds)
