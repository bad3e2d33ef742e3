"""Utility: the F1 over a task's answers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fedsim.data.encoding import IGNORED, Encoded
from fedsim.data.tasks import find_task
from fedsim.models import Model
from fedsim.training.batches import Batch

_BATCH_SIZE = 16


class Tally(NamedTuple):
    """Counts that add up over clients."""

    correct: int = 0
    predicted: int = 0
    expected: int = 0

    @property
    def score(self) -> float | None:
        return 200 * self.correct / (self.predicted + self.expected) if self.expected else None


@torch.no_grad()
def evaluate(model: Model, records: Sequence[Encoded], task: str, labels: Sequence[str]) -> Tally:
    goal = find_task(task)
    model.eval()
    by_length = sorted(records, key=lambda record: len(record.ids))
    correct = predicted = expected = 0
    for start in range(0, len(by_length), _BATCH_SIZE):
        batch = Batch.of(by_length[start : start + _BATCH_SIZE], model)
        for guess, truth in zip(goal.predict(batch.logits(model)), batch.labels, strict=True):
            found, wanted = (goal.answers(row[truth != IGNORED].tolist(), labels) for row in (guess, truth))
            correct += len(found & wanted)
            predicted += len(found)
            expected += len(wanted)
    return Tally(correct, predicted, expected)
