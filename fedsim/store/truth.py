"""What a client really trained on. Only scoring and granted knowledge read it."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from fedsim.data.encoding import Encoded
from fedsim.data.records import Record, Splits
from fedsim.options import Options
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Stored

DECOY_DRAWS = 5


class TrueRecord(Options):
    text: str
    ids: list[int]
    labels: list[int]
    spans: list[tuple[int, int, str]]

    @classmethod
    def of(cls, record: Record, encoded: Encoded) -> "TrueRecord":
        return cls(text=record.text, **asdict(encoded))


class Truth(Stored):
    # One batch for each local step. Under Poisson sampling a batch may be empty.
    batches: list[list[TrueRecord]]
    # Several draws of as many other records of the same client, as token ids. They set the chance level.
    decoys: list[list[list[int]]]

    @property
    def records(self) -> list[TrueRecord]:
        return [record for batch in self.batches for record in batch]


def draw_decoys(splits: Splits, batches: Sequence[Sequence[int]], seed: int) -> list[list[Record]]:
    """Other training records, and dev and test records where those run short."""
    used = {index for batch in batches for index in batch}
    count = sum(map(len, batches))
    others = [record for index, record in enumerate(splits.train) if index not in used]
    if len(others) < count:
        others += splits.dev + splits.test
    if not others or not count:
        return []
    rng = np.random.default_rng(seed)
    # A short pool is repeated: fewer decoys than records would understate chance.
    draws = (np.resize(rng.permutation(len(others)), count) for _ in range(DECOY_DRAWS))
    return [[others[index] for index in draw] for draw in draws]


def read_truth(folder: RunFolder, contributors: Sequence[str], round_number: int) -> Truth | None:
    """The contributors' truth as one, or None if any of it is missing."""
    files = [folder.truth(name, round_number) for name in contributors]
    if not all(file.exists() for file in files):
        return None
    parts = [Truth.load(file) for file in files]
    draws = zip(*(part.decoys for part in parts), strict=False)
    return Truth(
        batches=[batch for part in parts for batch in part.batches],
        decoys=[[decoy for own in draw for decoy in own] for draw in draws],
    )
