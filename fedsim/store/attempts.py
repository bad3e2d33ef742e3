"""One attack on one capture, as stored under reconstructions/."""

import itertools
import re
from pathlib import Path
from typing import Any, Literal

from fedsim.base.plugins import short_name
from fedsim.store.folder import RunFolder, round_stem
from fedsim.store.plans import Stored


class Attempt(Stored):
    attack: str
    options: dict[str, Any]
    seed: int
    # Equal for attempts by the same code and settings, of which a later one replaces an earlier.
    signature: str
    works_when: str
    client: str
    contributors: list[str]
    round: int
    max_length: int
    defenses: list[str]
    tampered: bool
    knowledge: list[str]
    # False if the attack was told not to adapt, or some defense was not allowed for.
    adaptive: bool
    not_allowed_for: list[str]
    status: Literal["ok", "not_applicable", "failed"]
    reason: str | None = None
    notes: list[str]
    seconds: float
    steps_run: int = 0
    texts: list[str]
    ids: list[list[int]] | None = None
    token_set: list[int] | None = None
    # One entry a text, from the attacks that give them.
    confidence: list[float] | None = None
    certified: list[bool] | None = None
    # What a verdict needs: where the attack is known to work, what hindered it, and the update's size.
    reach: dict[str, int] | None = None
    weaknesses: tuple[str, ...] = ()
    cut_short: bool = False
    local_steps: int = 1
    # None where the settings do not bound it, as under Poisson sampling.
    nominal_records: int | None = None
    # When the attack was asked for, in nanoseconds. It orders attacks that ran side by side.
    queued: int | None = None

    def file_in(self, folder: Path) -> Path:
        return folder / f"{round_stem(self.client, self.round)}.json"

    def keep_in(self, folder: Path) -> None:
        """A failure never replaces a result."""
        file = self.file_in(folder)
        if self.status == "ok" or not file.exists() or Attempt.load(file).status != "ok":
            self.save(file)


def attempt_folder(run: RunFolder, reference: str, signature: str, claimed: dict[Path, str]) -> Path:
    """reconstructions/<attack>, or <attack>-2 and so on where that is for work with another signature."""
    name = re.sub(r"[^\w.-]", "_", short_name(reference))
    for number in itertools.count(1):
        folder = run.reconstructions / (name if number == 1 else f"{name}-{number}")
        earlier = next(map(Attempt.load, folder.glob("*.json")), None)
        if claimed.setdefault(folder, earlier.signature if earlier else signature) == signature:
            return folder
    raise AssertionError("unreachable")


def stored_attempts(run: RunFolder) -> list[tuple[str, Attempt]]:
    """Every attempt with its folder's name, oldest attack first."""
    stored = {file: Attempt.load(file) for file in run.reconstructions.glob("*/*.json")}
    files = sorted(stored, key=lambda file: (stored[file].queued or file.stat().st_mtime_ns, file))
    folders = list(dict.fromkeys(file.parent.name for file in files))
    attempts = [(file.parent.name, stored[file]) for file in files]
    return sorted(attempts, key=lambda pair: (folders.index(pair[0]), pair[1].round, pair[1].client))
