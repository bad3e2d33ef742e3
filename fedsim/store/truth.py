"""What a client really trained on. Only scoring and granted knowledge read it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TypeVar

import numpy as np

from fedsim.base.errors import InputError
from fedsim.base.files import read_json
from fedsim.base.options import Options
from fedsim.data.encoding import Encoded
from fedsim.data.records import Record, Splits
from fedsim.store.captures import MODEL_FOLDER, MODEL_PLAN
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Stored
from fedsim.training.settings import Training

DECOY_DRAWS = 5
Item = TypeVar("Item")


class TrueRecord(Options):
    text: str
    ids: list[int]
    labels: list[int]
    spans: list[tuple[int, int, str]]

    @classmethod
    def of(cls, record: Record, encoded: Encoded) -> "TrueRecord":
        return cls(text=record.text, **asdict(encoded))

    def encoded(self) -> Encoded:
        return Encoded(self.ids, self.labels, self.spans)


class Truth(Stored):
    # One batch for each local step. Under Poisson sampling a batch may be empty.
    batches: list[list[TrueRecord]]
    # Several draws of as many other records of the same client, as token ids. They set the chance level.
    decoys: list[list[list[int]]]
    run_id: str | None = None
    # How the client would have trained without its defenses.
    undefended: Training | None = None

    @property
    def records(self) -> list[TrueRecord]:
        return [record for batch in self.batches for record in batch]


class Seen(Stored):
    """Records, as token ids, that a client of someone else's app has run. Its decoys are drawn from them."""

    records: list[list[int]]


def draw_decoys(splits: Splits, batches: Sequence[Sequence[int]], seed: int) -> list[list[Record]]:
    """Other training records, and dev and test records where those run short."""
    used = {index for batch in batches for index in batch}
    count = sum(map(len, batches))
    others = [record for index, record in enumerate(splits.train) if index not in used]
    if len(others) < count:
        others += splits.dev + splits.test
    return _draws(others, count, seed)


def _draws(others: Sequence[Item], count: int, seed: int) -> list[list[Item]]:
    if not others or not count:
        return []
    rng = np.random.default_rng(seed)
    # A short pool is repeated: fewer decoys than records would understate chance.
    draws = (np.resize(rng.permutation(len(others)), count) for _ in range(DECOY_DRAWS))
    return [[others[index] for index in draw.tolist()] for draw in draws]


def read_truth(folder: RunFolder, contributors: Sequence[str], round_number: int) -> Truth | None:
    """The contributors' truth as one, or None if any of it is missing."""
    files = [folder.truth(name, round_number) for name in contributors]
    if not all(file.exists() for file in files):
        return None
    parts, plan = [Truth.load(file) for file in files], folder.captures / MODEL_FOLDER / MODEL_PLAN
    run_id = read_json(plan).get("run_id") if plan.exists() else None
    for file, part in zip(files, parts, strict=True):
        if part.run_id and part.run_id != run_id:
            raise InputError(f"{file} is from another run than the captures, so it cannot score them.")
    draws = zip(
        *(
            part.decoys or _decoys_among_seen(folder, name, part)
            for name, part in zip(contributors, parts, strict=True)
        ),
        strict=False,
    )
    return Truth(
        batches=[batch for part in parts for batch in part.batches],
        decoys=[[decoy for own in draw for decoy in own] for draw in draws],
        undefended=parts[0].undefended,
    )


def _decoys_among_seen(folder: RunFolder, client: str, truth: Truth) -> list[list[list[int]]]:
    if not folder.seen(client).exists():
        return []
    used = {tuple(record.ids) for record in truth.records}
    others = [ids for ids in Seen.load(folder.seen(client)).records if tuple(ids) not in used]
    return _draws(others, len(truth.records), seed=0)
