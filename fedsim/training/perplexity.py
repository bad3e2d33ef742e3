"""A language model's utility: its perplexity, beside the base model's."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from fedsim.data.encoding import IGNORED, Encoded
from fedsim.models import Model
from fedsim.training.batches import Batch
from fedsim.training.evaluation import of_like_length
from fedsim.training.onednn import fast_linear_layers

# A model that has diverged still gets a finite score.
_LARGEST_LOSS = 50.0


class Losses(NamedTuple):
    """Floats, since Flower sends a list of one type."""

    summed: float = 0.0
    tokens: float = 0.0

    @classmethod
    def total(cls, losses: Iterable["Losses"]) -> Self:
        return cls(*map(math.fsum, zip(*losses, strict=True)))

    @property
    def perplexity(self) -> float | None:
        return math.exp(self.summed / self.tokens) if self.tokens else None


@dataclass(frozen=True)
class LossTally:
    """Only `overall` is sent."""

    overall: Losses
    of_base: Losses


@torch.no_grad()
def measure_losses(model: Model, records: Sequence[Encoded]) -> Losses:
    model.eval()
    parts = []
    with fast_linear_layers(model):
        for batch in (Batch.of(part, model) for part in of_like_length(records)):
            tokens = float((batch.labels != IGNORED).sum())
            parts.append(
                Losses(
                    tokens * float(batch.loss(model).nan_to_num(_LARGEST_LOSS).clamp_max(_LARGEST_LOSS)),
                    tokens,
                )
            )
    return Losses.total(parts)
