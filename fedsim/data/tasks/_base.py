"""What a task must say about itself. Reading a config loads every task, so none imports torch at the top."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from fedsim.data.pieces import Pieces
from fedsim.data.records import Record

if TYPE_CHECKING:
    from torch import Tensor


def cross_entropy(logits: "Tensor", labels: "Tensor") -> "Tensor":
    import torch.nn.functional as F

    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)


class Task(ABC):
    """What a head learns: its targets, loss and metric. [Its members](models.md#adding-a-task).

    Args:
        name: The value of `task`.
    """

    # transformers' class is AutoModelFor<head>.
    head: str
    # Its `problem_type` in a transformers config, where several tasks share a head.
    problem_type: str | None = None
    # peft's `task_type`.
    adapter_type: str | None
    # The field of a record that it learns from.
    learns_from: Literal["label", "labels", "entities", "text"]
    # Whether there is a label for each token. If not, the head reads one token alone.
    per_token: bool
    # Whether each token is predicted from those before it, so that the model can write.
    is_causal: bool = False
    # From logits and labels, with the axes (record, label), to each label's loss: 0 where it is ignored.
    losses: Callable[["Tensor", "Tensor"], "Tensor"]
    # The name of the F1 over `answers`, as results show it, or `perplexity`.
    metric: str
    # The share of a record's tokens that a step hides.
    masked_share: float = 0.0

    def __init__(self, name: str) -> None:
        self.name = name

    def has_head(self, architecture: str, config: Any) -> bool:
        return architecture.endswith(f"For{self.head}")

    @abstractmethod
    def targets(self, record: Record, pieces: Pieces, label_ids: Mapping[str, int]) -> list[int | None]:
        """The labels of a record whose text became `pieces`. The loss ignores None."""

    @property
    def is_self_supervised(self) -> bool:
        """It has no labels of the user's, and its head comes with any pretrained model."""
        return self.learns_from == "text"

    @property
    def masks_tokens(self) -> bool:
        """Whether each step gives the model other tokens than the record's own."""
        return self.is_self_supervised and not self.is_causal

    @property
    def uses_cross_entropy(self) -> bool:
        return self.losses is cross_entropy

    def for_a_step(
        self, ids: Sequence[int], tokenizer: Any, rng: random.Random
    ) -> tuple[list[int], list[int | None]]:
        """Where it `masks_tokens`: the tokens that the model is given this time, and their targets."""
        raise NotImplementedError

    def choices(self, outputs: int) -> tuple[int, int]:
        """How many targets a head with these outputs decides at once, and among how many classes."""
        return 1, outputs

    def class_logits(self, logits: "Tensor") -> "Tensor":
        """The head's outputs, with a target's classes as the last axis."""
        return logits

    def predict(self, logits: "Tensor") -> "Tensor":
        return logits.argmax(-1)

    @abstractmethod
    def answers(self, targets: Sequence[int], labels: Sequence[str]) -> set[object]:
        """What a record's targets, true or predicted, say about it. Ignored ones are left out."""
