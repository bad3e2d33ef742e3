"""DeBERTa-v2 and v3."""

from fedsim.models.families._base import Head
from fedsim.models.families.bert import Bert


class Deberta(Bert):
    model_types = ("deberta-v2",)
    prefix = "deberta"
    layer_parts = Bert.layer_parts._replace(
        query="attention.self.query_proj", key="attention.self.key_proj", value="attention.self.value_proj"
    )
    sequence_head = Head("pooler.dense", "gelu", "classifier")
    # Its attention is disentangled into content and relative position.
    computes_like_bert = False
    has_batch_axis = False
    takes_additive_mask = False

    def has_no_gradient(self, name: str) -> bool:
        """A key also meets the relative positions, so its bias counts."""
        return False
