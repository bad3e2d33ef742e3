"""One attack on one capture, as stored under reconstructions/."""

import itertools
import re
from pathlib import Path

from pydantic import Field, model_validator

from fedsim.base.options import Options
from fedsim.base.plugins import short_name
from fedsim.store.attack_result import Method, Outcome, Update
from fedsim.store.evidence import Kind
from fedsim.store.folder import RunFolder, round_stem
from fedsim.store.plans import Stored


class Lineup(Options):
    """Records that differ in one sensitive value, as token ids, and each one's score."""

    type: str
    records: list[list[int]]
    scores: list[float]


class Attempt(Stored, Outcome, Update, Method):
    max_length: int
    ids: list[list[int]] | None = None
    token_set: list[int] | None = None
    # `ids`, or `token_set` as one list, where the defenses' `read_back` changes them. `texts` are of these.
    read_back: list[list[int]] | None = Field(None, exclude_if=lambda value: value is None)
    # From a membership attack: one score a candidate, and the candidates' token ids.
    scores: list[float] | None = None
    baselines: dict[str, list[float]] = Field(default_factory=dict)
    candidates: list[list[int]] = Field(default_factory=list)
    # For candidates from a file: the line or row where each starts.
    candidate_places: list[int] = Field(default_factory=list)
    lineups: list[Lineup] = Field(default_factory=list)
    # From a test of extraction, as token ids.
    prompts: list[list[int]] = Field(default_factory=list, exclude_if=lambda value: not value)
    completions: list[list[int]] | None = Field(None, exclude_if=lambda value: value is None)
    base_completions: list[list[int]] | None = Field(None, exclude_if=lambda value: value is None)
    # When the attack was asked for, in nanoseconds. It orders attacks that ran side by side.
    queued: int | None = None
    # Whether a job's time limit ended it, so that resuming tries it again.
    out_of_time: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: object) -> object:
        """Format 1 does not store `decisive`. Its only decisive attack was `untangle`."""
        return (
            {"decisive": fields.get("attack") == "untangle", **fields} if isinstance(fields, dict) else fields
        )

    @property
    def kind(self) -> Kind | None:
        if self.status != "ok":
            return None
        if self.completions is not None:
            return "extraction"
        return "membership" if self.scores is not None else "text" if self.token_set is None else "tokens"

    def file_in(self, folder: Path) -> Path:
        return folder / f"{round_stem(self.client, self.round)}.json"

    def keep_in(self, folder: Path) -> None:
        """A failure never replaces a result, and neither does a skip or what a time limit left."""
        file = self.file_in(folder)
        if not file.exists() or self._worth >= Attempt.load(file)._worth:
            self.save(file)

    @property
    def is_final(self) -> bool:
        """Whether another try would give the same."""
        return self.status in ("ok", "not_applicable") and not self.out_of_time

    @property
    def _worth(self) -> tuple[bool, ...]:
        return self.status == "ok", self.status != "skipped", not self.out_of_time


def attempt_folder(run: RunFolder, reference: str, signature: str, claimed: dict[Path, str]) -> Path:
    """reconstructions/<attack>, or <attack>-2 and so on where that is for work with another signature."""
    name = _folder_name(reference)
    for number in itertools.count(1):
        folder = run.reconstructions / (name if number == 1 else f"{name}-{number}")
        earlier = next(map(Attempt.load, folder.glob("*.json")), None)
        if claimed.setdefault(folder, earlier.signature if earlier else signature) == signature:
            return folder
    raise AssertionError("unreachable")


def give_plain_name(folder: Path, reference: str) -> None:
    """Move an attack's folder to reconstructions/<attack>. What lay there takes the numbered name."""
    plain, aside = folder.with_name(_folder_name(reference)), folder.with_name(".aside")
    if folder != plain:
        for source, target in ((plain, aside), (folder, plain), (aside, folder)):
            source.rename(target)


def _folder_name(reference: str) -> str:
    return re.sub(r"[^\w.-]", "_", short_name(reference))


def stored_attempts(run: RunFolder) -> list[tuple[str, Attempt]]:
    """Every attempt with its folder's name, oldest attack first."""
    stored = {file: Attempt.load(file) for file in run.reconstructions.glob("*/*.json")}
    files = sorted(stored, key=lambda file: (stored[file].queued or file.stat().st_mtime_ns, file))
    folders = list(dict.fromkeys(file.parent.name for file in files))
    attempts = [(file.parent.name, stored[file]) for file in files]
    return sorted(attempts, key=lambda pair: (folders.index(pair[0]), pair[1].round, pair[1].client))
