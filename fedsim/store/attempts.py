"""One attack on one capture, as stored under reconstructions/."""

import itertools
import re
from pathlib import Path
from typing import Any, Literal

from fedsim.plugins import short_name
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

    def file_in(self, folder: Path) -> Path:
        return folder / f"{round_stem(self.client, self.round)}.json"

    def keep_in(self, folder: Path) -> None:
        """A failure never replaces a result."""
        file = self.file_in(folder)
        if self.status == "ok" or not file.exists() or Attempt.load(file).status != "ok":
            self.save(file)


def attempt_folder(run: RunFolder, reference: str, signature: str) -> Path:
    """reconstructions/<attack>, or <attack>-2 and so on where that holds work with another signature."""
    name = re.sub(r"[^\w.-]", "_", short_name(reference))
    for number in itertools.count(1):
        folder = run.reconstructions / (name if number == 1 else f"{name}-{number}")
        earlier = next(map(Attempt.load, folder.glob("*.json")), None)
        if earlier is None or earlier.signature == signature:
            return folder
    raise AssertionError("unreachable")


def stored_attempts(run: RunFolder) -> list[tuple[str, Attempt]]:
    """Every attempt with its folder's name, oldest attack first."""
    files = sorted(run.reconstructions.glob("*/*.json"), key=lambda file: (file.stat().st_mtime_ns, file))
    folders = list(dict.fromkeys(file.parent.name for file in files))
    attempts = [(file.parent.name, Attempt.load(file)) for file in files]
    return sorted(attempts, key=lambda pair: (folders.index(pair[0]), pair[1].round, pair[1].client))
