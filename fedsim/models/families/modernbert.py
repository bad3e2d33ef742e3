"""ModernBERT."""

import torch
from torch import Tensor

from fedsim.models import Model
from fedsim.models.families._base import Family, Head, Layer
from fedsim.models.families._block import PreNormBlock, rotated


class _Block(PreNormBlock):
    """Rotary positions, a sliding window in some layers, and a gated feed-forward block."""

    def __init__(self, family: Family, model: Model, index: int) -> None:
        super().__init__(family, model, index)
        self._rotary, self._kind = (
            model.base_model.get_submodule("rotary_emb"),
            model.config.layer_types[index],
        )
        self._window = model.config.sliding_window if self._kind == "sliding_attention" else None

    def scores(self, queries: Tensor, keys: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        queries = rotated(queries, *self._rotary(queries, query_positions[None], self._kind))
        keys = rotated(keys, *self._rotary(keys, key_positions[None], self._kind))
        scores = super().scores(queries, keys, query_positions, key_positions)
        if self._window is None:
            return scores
        return scores.masked_fill((query_positions[:, None] - key_positions).abs() > self._window, -torch.inf)

    def activations(self, normed: Tensor) -> Tensor:
        inner, gate = self.expand(normed).chunk(2, -1)
        return self.activation(inner) * gate


class ModernBert(Family):
    model_types = ("modernbert",)
    prefix = "model"
    embeddings = "embeddings"
    words = "embeddings.tok_embeddings"
    positions = None
    token_types = None
    embedding_norm = "embeddings.norm"
    embedding_dropout = "embeddings.drop"
    layers = "layers"
    # One projection gives the queries, keys and values, and each norm comes before its block.
    layer_parts = Layer(
        query="attn.Wqkv",
        key="attn.Wqkv",
        value="attn.Wqkv",
        attention_output="attn.Wo",
        attention_norm="attn_norm",
        expand="mlp.Wi",
        activation="mlp.act",
        contract="mlp.Wo",
        output_norm="mlp_norm",
    )
    sequence_head = Head("head.dense", "gelu", "classifier", norm="head.norm")
    token_head = "classifier"
    head_modules = ("head", "classifier")
    block = _Block
    takes_additive_mask = False

    def first_position(self, model: Model) -> int:
        return 0

    def attention_dropout(self, attention: torch.nn.Module) -> torch.nn.Module:
        """ModernBERT keeps its attention's dropout as a rate, with no layer."""
        return torch.nn.Identity()

    def has_no_gradient(self, name: str) -> bool:
        return False
