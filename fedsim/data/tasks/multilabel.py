"""Any number of labels on each record."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fedsim.data.pieces import Pieces
from fedsim.data.records import Record
from fedsim.data.tasks._base import Task, cross_entropy

if TYPE_CHECKING:
    from torch import Tensor


class Multilabel(Task):
    head = "SequenceClassification"
    problem_type = "multi_label_classification"
    adapter_type = "SEQ_CLS"
    learns_from = "labels"
    per_token = False
    losses = staticmethod(cross_entropy)
    metric = "micro_f1"

    def has_head(self, architecture: str, config: Any) -> bool:
        return super().has_head(architecture, config) and config.problem_type == self.problem_type

    def targets(self, record: Record, pieces: Pieces, label_ids: Mapping[str, int]) -> list[int | None]:
        own = {label_ids[label] for label in record.all_labels}
        return [int(index in own) for index in range(len(label_ids))]

    def choices(self, outputs: int) -> tuple[int, int]:
        return outputs, 2

    def class_logits(self, logits: "Tensor") -> "Tensor":
        """Binary cross-entropy is the cross-entropy of two classes, of which the first has the logit 0."""
        import torch.nn.functional as F

        return F.pad(logits[..., None], (1, 0))

    def answers(self, targets: Sequence[int], labels: Sequence[str]) -> set[object]:
        return {label for label, target in zip(labels, targets, strict=True) if target}
