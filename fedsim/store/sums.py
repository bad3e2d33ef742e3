"""What all the rounds of a training add up to, in a few stretches of rounds, under captures/sums/.

r<n>.json lists the stretches after round n. Its files lie beside it, or are those of a whole capture.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from fedsim.base.plugins import short_name
from fedsim.base.tensors import Tensors
from fedsim.store import captures
from fedsim.store.captures import Capture
from fedsim.store.plans import Stored

SUMS_FOLDER = "sums"
# Gradients change as the weights move, so the start, the middle and the end of a training are kept apart.
MOST_STRETCHES = 3
# Under secure aggregation, the key of the one mean that all clients share.
MASKED = ""
# From captures/. It comes from a file, so it is not trusted to stay inside the folder.
File = Annotated[str, Field(pattern=r"^((sums|weights)/)?[^/\\]+\.safetensors$")]


class Mean(Stored):
    """The mean of a client's gradients or weight differences over a stretch."""

    capture: Capture
    file: File
    # Whether the file is that of a whole capture, and so holds the reply as it arrived.
    is_reply: bool = False
    # The client's shares of the server's mean, summed over the rounds.
    weight: float
    # Whether all its rounds had the same share, and the same contributors.
    is_even: bool = True
    is_one_crowd: bool = True


class Stretch(Stored):
    rounds: tuple[int, ...]
    # The global weights before and after it. No `end`: the model did not change.
    start: File
    end: File | None = None
    means: dict[str, Mean]
    # The global change over the weighted sum of the updates, and whether the two are proportional.
    scale: float = 1.0
    is_linear: bool = True
    # The deviation of the server's own noise on the global change.
    noise: float = 0.0

    @property
    def files(self) -> set[str]:
        return {self.start, self.end or self.start, *(mean.file for mean in self.means.values())}


class Index(Stored):
    run_id: str | None = None
    stretches: tuple[Stretch, ...] = ()
    # The first round with whole captures, which shows what a fellow client sees of a single round.
    first_captured: Stretch | None = None
    # The rounds in which each client sent an update.
    sent: dict[str, tuple[int, ...]] = Field(default_factory=dict)

    @property
    def files(self) -> set[str]:
        return {file for each in (*self.stretches, self.first_captured) if each for file in each.files}


def index_files(folder: Path) -> dict[int, Path]:
    """By round. `folder` is captures/."""
    files = (folder / SUMS_FOLDER).glob("r*.json")
    return {int(file.stem[1:]): file for file in files if file.stem[1:].isdecimal()}


class Sums:
    """The latest sums in a captures/ folder. One of format 3 or earlier has none."""

    def __init__(self, folder: Path) -> None:
        files = index_files(folder)
        self.folder, self._file = folder, files[max(files)] if files else folder
        self.index = Index.load(self._file) if files else Index()

    def check(self, run_id: str | None) -> None:
        """Refuses files that are cut short, or come from another run."""
        for file in sorted(self.index.files):
            captures.require_of_run(self.folder / file, run_id, self._file)

    def weights(self, file: str) -> Tensors:
        return {name: tensor.float() for name, tensor in captures.read_sound(self.folder / file).items()}

    def first_weights(self) -> Tensors:
        return self.weights(self.index.stretches[0].start)

    def last_weights(self) -> Tensors:
        last = self.index.stretches[-1]
        return self.weights(last.end or last.start)


def mean_capture(parts: Sequence[Capture], shares: Sequence[float]) -> Capture:
    """The description of a weighted mean of these updates. `shares` add up to 1."""
    pairs = list(zip(parts, shares, strict=True))
    fullest = max(reversed(parts), key=lambda each: (each.training.steps, each.training.batch_size))
    shared = [entry for entry in fullest.defenses if all(entry in each.defenses for each in parts)]
    uneven = {short_name(entry.name) for each in parts for entry in each.defenses if entry not in shared}
    frozen = [name for name in fullest.training.frozen if all(name in each.training.frozen for each in parts)]
    rounds = sorted({number for each in parts for number in each.rounds or [each.round]})
    return fullest.model_copy(
        update={
            "contributors": tuple(dict.fromkeys(name for each in parts for name in each.contributors)),
            "round": rounds[-1],
            "rounds": tuple(rounds),
            "training": fullest.training.replace(frozen=frozen),
            "defenses": tuple(shared),
            "uneven_defenses": tuple(sorted(uneven.union(*(each.uneven_defenses for each in parts)))),
            "tensors": tuple(dict.fromkeys(name for each in parts for name in each.tensors)),
            "records": sum(each.records or 0 for each in parts),
            "rounding": math.hypot(*(each.rounding * share for each, share in pairs)),
            "examples": (),
            "update_shares": tuple(share * inner for each, share in pairs for inner in each.shares),
            "half_precision": any(each.half_precision for each in parts),
            "weaknesses": tuple(dict.fromkeys(name for each in parts for name in each.weaknesses)),
        }
    )
