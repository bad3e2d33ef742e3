"""MPNet."""

from fedsim.models import Model
from fedsim.models.families._base import Head
from fedsim.models.families.bert import Bert


class MpNet(Bert):
    model_types = ("mpnet",)
    prefix = "mpnet"
    token_types = None
    layer_parts = Bert.layer_parts._replace(
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )
    sequence_head = Head("classifier.dense", "tanh", "classifier.out_proj")
    # Its attention has a bias for relative positions.
    computes_like_bert = False
    has_batch_axis = False

    def first_position(self, model: Model) -> int:
        """Positions count on from 1, whatever the padding token's id."""
        return 2
