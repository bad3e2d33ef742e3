"""ModernBERT."""

from typing import Any

import torch

from fedsim.models import Model
from fedsim.models.families._base import Family, Head, Layer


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
    computes_like_bert = False
    takes_additive_mask = False

    def first_position(self, model: Model) -> int:
        return 0

    def attention_dropout(self, attention: Any) -> Any:
        """It has a rate for that, and no layer."""
        return torch.nn.Identity()

    def has_no_gradient(self, name: str) -> bool:
        return False
