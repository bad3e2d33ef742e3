"""Taking up a run folder again after a run was cut short."""

import re
import shutil
from pathlib import Path

from fedsim.base.errors import InputError
from fedsim.base.files import remove_partial_files
from fedsim.config.loading import ConfigSource
from fedsim.store.attempts import Attempt
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress, ServerPlan
from fedsim.store.sums import index_files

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
    for number, file in index_files(folder.captures).items():
        if number > len(progress.rounds):
            file.unlink()
    if len(progress.rounds) < ServerPlan.load(folder.server_plan).rounds:
        # `fedsim attack` may have tested the rounds so far as if they were all.
        for file in list(folder.reconstructions.glob("*/*.json")):
            if Attempt.load(file).summed:
                file.unlink()
    progress.model_copy(update={"error": None, "roll_called": False}).save(folder.progress)
    if timeout:
        ServerPlan.load(folder.server_plan).model_copy(update={"timeout": timeout}).save(folder.server_plan)
    return len(progress.rounds)
