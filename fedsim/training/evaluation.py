"""Utility: accuracy, or F1 over whole entities."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fedsim.data.encoding import IGNORED, Encoded
from fedsim.data.records import Task
from fedsim.data.tags import spans_from_tags
from fedsim.models import Model
from fedsim.training.batches import Batch

METRICS = {"ner": "f1", "classification": "accuracy"}
_BATCH_SIZE = 16


class Tally(NamedTuple):
    """Counts that add up over clients. With one answer a record, their F1 is the accuracy."""

    correct: int = 0
    predicted: int = 0
    expected: int = 0

    @property
    def score(self) -> float | None:
        return 200 * self.correct / (self.predicted + self.expected) if self.expected else None


@torch.no_grad()
def evaluate(model: Model, records: Sequence[Encoded], task: Task, labels: Sequence[str]) -> Tally:
    def answers(row: torch.Tensor) -> set[object]:
        names = [labels[index] for index in row.tolist()]
        return set(spans_from_tags(names) if task == "ner" else names)

    model.eval()
    by_length = sorted(records, key=lambda record: len(record.ids))
    correct = predicted = expected = 0
    for start in range(0, len(by_length), _BATCH_SIZE):
        batch = Batch.of(by_length[start : start + _BATCH_SIZE], model)
        for guess, truth in zip(batch.logits(model).argmax(-1), batch.labels, strict=True):
            found, wanted = answers(guess[truth != IGNORED]), answers(truth[truth != IGNORED])
            correct += len(found & wanted)
            predicted += len(found)
            expected += len(wanted)
    return Tally(correct, predicted, expected)
