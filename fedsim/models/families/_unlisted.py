"""An encoder without a file of its own, such as ERNIE or RoFormer."""

from collections.abc import Collection

import torch

from fedsim.models import Model
from fedsim.models.families.bert import Bert


class Unlisted(Bert):
    """An encoder of no listed family. Its word embeddings, and any other part in use, have BERT's names."""

    model_types = ()
    head_modules = ("pooler", "pre_classifier", "classifier")
    block = None
    has_batch_axis = False
    takes_additive_mask = False

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.sequence_head = Bert.sequence_head._replace(hidden=self.path("pooler.dense"))

    def first_position(self, model: Model) -> int:
        table = getattr(self.module(model, self.embeddings), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        return 0 if padding is None else padding + 1

    def attention_dropout(self, attention: torch.nn.Module) -> torch.nn.Module:
        name = "attention_dropout" if hasattr(attention, "attention_dropout") else "dropout"
        return getattr(attention, name)

    def output_layer(self, names: Collection[str]) -> str | None:
        return "classifier.out_proj" if "classifier.out_proj.weight" in names else super().output_layer(names)
