"""DeBERTa-v2 and v3."""

from typing import Any

import torch
from torch import Tensor

from fedsim.models import Model
from fedsim.models.families._base import Family, Head
from fedsim.models.families._block import Block
from fedsim.models.families.bert import Bert


class _Block(Block):
    """A query meets the key of each relative position, and a key its query (He et al., 2021)."""

    def __init__(self, family: Family, model: Model, index: int) -> None:
        from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

        super().__init__(family, model, index)
        attention: Any = model.get_submodule(family.layer(index).query.rpartition(".")[0])
        self._terms = 1 + len({"c2p", "p2c"} & set(attention.pos_att_type))
        self._shares_projections = attention.relative_attention and attention.share_att_key
        self._keys = self._queries = None
        if not attention.relative_attention:
            return
        encoder: Any = model.base_model.encoder
        table = encoder.get_rel_embedding()
        if "c2p" in attention.pos_att_type:
            self._keys = self.split((self.key if attention.share_att_key else attention.pos_key_proj)(table))
        if "p2c" in attention.pos_att_type:
            self._queries = self.split(
                (self.query if attention.share_att_key else attention.pos_query_proj)(table)
            )
        longest = model.config.max_position_embeddings
        offsets = torch.arange(1 - longest, longest, device=table.device)
        if attention.position_buckets > 0:
            offsets = make_log_bucket_position(
                offsets, attention.position_buckets, attention.max_relative_positions
            )
        # The table's row for each position of a query less that of a key, with 0 first.
        self._rows = (offsets.long() + attention.pos_ebd_size).clamp(0, len(table) - 1).roll(1 - longest)

    @property
    def readers(self) -> list[torch.nn.Module]:
        return [self.value] if self._shares_projections else super().readers

    def scores(self, queries: Tensor, keys: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        scores = queries @ keys.mT
        if self._keys is not None or self._queries is not None:
            farthest = len(self._rows) // 2
            rows = self._rows[(query_positions[:, None] - key_positions).clamp(-farthest, farthest)]
            used = slice(int(rows.min()), int(rows.max()) + 1)
            rows = (rows - used.start).expand_as(scores)
        if self._keys is not None:
            scores = scores + (queries @ self._keys[:, used].mT).gather(2, rows)
        if self._queries is not None:
            scores = scores + (self._queries[:, used] @ keys.mT).gather(1, rows)
        return scores * (self._terms * queries.shape[-1]) ** -0.5

    def own_scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        scores = (queries * keys).sum(-1)
        for side, table in ((queries, self._keys), (keys, self._queries)):
            scores = scores if table is None else scores + (side * table[:, self._rows[:1]]).sum(-1)
        return scores * (self._terms * queries.shape[-1]) ** -0.5


class Deberta(Bert):
    model_types = ("deberta-v2",)
    prefix = "deberta"
    layer_parts = Bert.layer_parts._replace(
        query="attention.self.query_proj", key="attention.self.key_proj", value="attention.self.value_proj"
    )
    sequence_head = Head("pooler.dense", "gelu", "classifier")
    relative_positions = "encoder.rel_embeddings"
    block = _Block
    has_batch_axis = False
    takes_additive_mask = False

    def plain_layers(self, model: Model) -> int:
        """v2's largest models have a convolution after the first layer."""
        if self.module(model, "embeddings").embed_proj is not None:
            return 0
        return 1 if self.module(model, "encoder").conv is not None else model.config.num_hidden_layers

    def record_dropouts(self, model: Model) -> list[torch.nn.Dropout]:
        shared = [layer for name, layer in model.named_modules() if name.endswith(".pos_dropout")]
        return [layer for layer in super().record_dropouts(model) if layer not in shared]

    def has_no_gradient(self, name: str) -> bool:
        """A key also meets the relative positions, so its bias counts."""
        return False
