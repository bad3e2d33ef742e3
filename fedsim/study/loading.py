"""From a name or a file, a scale and overrides to a checked study."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.base.errors import InputError, suggest
from fedsim.base.plugins import experiment
from fedsim.config.loading import anchored_plugins, read_settings
from fedsim.config.overrides import assign
from fedsim.config.schema import Config
from fedsim.config.validation import validate
from fedsim.planning.origin import config_as_data
from fedsim.study.schema import Study

SCALES = ("smoke", "cpu", "paper")
# A scale adds to these, and replaces the other keys.
_MERGED = ("config", "axes", "settings")


@dataclass(frozen=True)
class LoadedStudy:
    study: Study
    scale: str
    # Paths in the file are relative to this.
    folder: Path
    # Config keys from the command line, which hold in every run.
    overrides: list[tuple[str, object]]
    command: str

    @property
    def definition(self) -> dict[str, Any]:
        return {
            **self.study.model_dump(mode="json", exclude={"published"}),
            "overrides": dict(self.overrides),
        }


def studies_folder() -> Path:
    return Path(experiment("studies").load().__file__).parent


def shipped_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(studies_folder().glob("*.yaml"))}


def undefended(job: Config) -> dict[str, Any]:
    settings = config_as_data(job)
    for client in settings["clients"].values():
        client.pop("defenses", None)
    return {**settings, "defenses": [], "server": {**settings["server"], "central_dp": None}}


def load_study(name: str, scale: str, assignments: Sequence[tuple[str, object]] = ()) -> LoadedStudy:
    shipped = shipped_studies()
    if name not in shipped and not name.lower().endswith((".yaml", ".yml")):
        raise InputError(f"There is no study '{name}'. Give a YAML file, or one of: {', '.join(shipped)}.")
    path = shipped.get(name) or Path(name).expanduser().absolute()
    settings = read_settings(path)
    scales = settings.pop("scales", None) or {scale: {}}
    if not isinstance(scales, dict) or not all(isinstance(keys, dict | None) for keys in scales.values()):
        raise InputError(
            f"{path}: `scales` takes a mapping of the study's keys under each of {', '.join(SCALES)}."
        )
    if scale not in SCALES or scale not in scales:
        raise InputError(
            f"{path.name} has no scale '{scale}'."
            f" {suggest(scale, [known for known in SCALES if known in scales] or SCALES)}"
        )
    for key, value in (scales[scale] or {}).items():
        both = key in _MERGED and isinstance(value, dict) and isinstance(settings.get(key), dict)
        settings[key] = {**settings[key], **value} if both else value
    settings["defenses"] = _stacks(settings.get("defenses", []), path.parent)
    overrides = []
    for key, value in assignments:
        first = key.partition(".")[0]
        if key == "defenses":
            settings["defenses"] += _stacks(value, Path.cwd())
        elif first in Study.model_fields:
            assign(settings, key, value)
        elif first in ("seed", "private_seed"):
            raise InputError("A study sets each run's seeds itself. Set `seeds`, as in --set 'seeds=[0, 1]'.")
        elif first in Config.model_fields:
            overrides.append((key, value))
        else:
            raise InputError(
                f"Unknown key '{first}'. {suggest(first, {*Study.model_fields, *Config.model_fields})}"
            )
    flags = [
        part
        for key, value in assignments
        for part in ("--set", f"{key}={json.dumps(value, ensure_ascii=False)}")
    ]
    command = shlex.join(["fedsim", "study", name, "--scale", scale, *flags])
    return LoadedStudy(validate(Study, settings, path.name), scale, path.parent, overrides, command)


def _stacks(value: object, folder: Path) -> list[object]:
    stacks = value if isinstance(value, list) else [value]
    return [anchored_plugins(stack if isinstance(stack, list) else [stack], folder) for stack in stacks]
