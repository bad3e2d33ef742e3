"""DistilBERT."""

from fedsim.models.families._base import Head, Layer
from fedsim.models.families.bert import Bert


class DistilBert(Bert):
    model_types = ("distilbert",)
    prefix = "distilbert"
    token_types = None
    layers = "transformer.layer"
    layer_parts = Layer(
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        expand="ffn.lin1",
        activation="ffn.activation",
        contract="ffn.lin2",
        output_norm="output_layer_norm",
    )
    sequence_head = Head("pre_classifier", "relu", "classifier")
    head_modules = ("pre_classifier", "classifier")
