"""Predicting each token from those before it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fedsim.data.pieces import Pieces
from fedsim.data.records import Record
from fedsim.data.tasks._base import Task, cross_entropy

if TYPE_CHECKING:
    from torch import Tensor


class CausalLm(Task):
    head = "CausalLM"
    adapter_type = "CAUSAL_LM"
    learns_from = "text"
    per_token = True
    is_causal = True
    losses = staticmethod(cross_entropy)
    metric = "perplexity"

    def has_head(self, architecture: str, config: Any) -> bool:
        return super().has_head(architecture, config) or architecture == "GPT2LMHeadModel"

    def targets(self, record: Record, pieces: Pieces, label_ids: Mapping[str, int]) -> list[int | None]:
        """As in transformers, a token's label is the token itself. Nothing predicts the first."""
        rest = zip(pieces.all_ids[1:], pieces.has_loss[1:], strict=True)
        return [None, *(token if has_loss else None for token, has_loss in rest)]

    def class_logits(self, logits: "Tensor") -> "Tensor":
        return logits.roll(1, -2)

    def answers(self, targets: Sequence[int], labels: Sequence[str]) -> set[object]:
        return set(enumerate(targets))
