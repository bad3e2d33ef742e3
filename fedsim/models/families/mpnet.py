"""MPNet."""

from typing import Any

from torch import Tensor

from fedsim.models import Model
from fedsim.models.families._base import Family, Head
from fedsim.models.families._block import Block
from fedsim.models.families.bert import Bert


class _Block(Block):
    """Attention has a bias for each relative position."""

    def __init__(self, family: Family, model: Model, index: int) -> None:
        super().__init__(family, model, index)
        self._encoder: Any = model.base_model.encoder

    def scores(self, queries: Tensor, keys: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        plain = super().scores(queries, keys, query_positions, key_positions)
        return plain + self._bias(key_positions - query_positions[:, None])

    def own_scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return super().own_scores(queries, keys) + self._bias(queries.new_zeros(1).long())

    def _bias(self, offsets: Tensor) -> Tensor:
        return self._encoder.relative_attention_bias.weight.T[
            :, self._encoder.relative_position_bucket(offsets)
        ]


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
    relative_positions = "encoder.relative_attention_bias"
    block = _Block
    has_batch_axis = False

    def first_position(self, model: Model) -> int:
        """Positions count on from 1, whatever the padding token's id."""
        return 2
