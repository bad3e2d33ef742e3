"""What a client's gradient canaries have shown so far. It holds nothing of the client's records."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from pydantic import BaseModel

from fedsim.base.files import read_metadata, read_tensors, sync, write_tensors


class CanaryTally(BaseModel):
    # The last round that is counted.
    round: int = 0
    # The chance that an included canary was in no batch.
    missed: float = 1
    # The number and the sum of the gradient's entries whose canary was in the step's batch.
    hits: int = 0
    signal: float = 0
    # The number and the sum of squares of all other entries.
    blanks: int = 0
    noise: float = 0
    # The smallest noise multiplier that the defense booked for these steps.
    booked_noise: float | None = None


class CanaryEvidence(NamedTuple):
    # Each canary's coin, and a score that is made from the noisy gradients alone.
    included: torch.Tensor
    scores: torch.Tensor
    tally: CanaryTally

    def save(self, path: Path) -> None:
        tensors = {"included": self.included, "scores": self.scores}
        write_tensors(path, tensors, tally=self.tally.model_dump_json())
        sync(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        tally = CanaryTally.model_validate_json(read_metadata(path)["tally"])
        return cls(**read_tensors(path), tally=tally)
