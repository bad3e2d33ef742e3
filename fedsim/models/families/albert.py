"""ALBERT."""

from typing import Any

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
    # Its embeddings are projected before the first layer.
    computes_like_bert = False
    shares_layers = True

    def attention_dropout(self, attention: Any) -> Any:
        return attention.attention_dropout
