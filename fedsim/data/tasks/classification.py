"""One class for each record."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedsim.data.pieces import Pieces
from fedsim.data.records import Record
from fedsim.data.tasks._base import Task, cross_entropy


class Classification(Task):
    head = "SequenceClassification"
    problem_type = "single_label_classification"
    adapter_type = "SEQ_CLS"
    learns_from = "label"
    per_token = False
    losses = staticmethod(cross_entropy)
    # With one answer a record, F1 is the accuracy.
    metric = "accuracy"

    def has_head(self, architecture: str, config: Any) -> bool:
        """The same class serves for several labels a record, and with one output for regression."""
        one_of_several = config.problem_type in (None, self.problem_type) and config.num_labels > 1
        return super().has_head(architecture, config) and one_of_several

    def targets(self, record: Record, pieces: Pieces, label_ids: Mapping[str, int]) -> list[int | None]:
        return [label_ids[str(record.label)]]

    def answers(self, targets: Sequence[int], labels: Sequence[str]) -> set[object]:
        return {labels[target] for target in targets}
