"""ALBERT."""

from typing import cast

import torch

from fedsim.models import Model
from fedsim.models.families._base import Head, Layer
from fedsim.models.families.bert import Bert


class Albert(Bert):
    model_types = ("albert",)
    prefix = "albert"
    layers = "encoder.albert_layer_groups.0.albert_layers"
    layer_parts = Layer(
        query="attention.query",
        key="attention.key",
        value="attention.value",
        attention_output="attention.dense",
        attention_norm="attention.LayerNorm",
        expand="ffn",
        activation="activation",
        contract="ffn_output",
        output_norm="full_layer_layer_norm",
    )
    sequence_head = Head("albert.pooler", "tanh", "classifier")
    embedding_projection = "encoder.embedding_hidden_mapping_in"
    shares_layers = True

    def layer_path(self, index: int) -> str:
        return super().layer_path(0)

    def plain_layers(self, model: Model) -> int:
        config = model.config
        return config.num_hidden_layers // config.num_hidden_groups if config.inner_group_num == 1 else 1

    def attention_dropout(self, attention: torch.nn.Module) -> torch.nn.Module:
        return cast(torch.nn.Module, attention.attention_dropout)
