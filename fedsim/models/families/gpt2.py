"""GPT-2 and DistilGPT-2."""

from typing import cast

import torch
from transformers.pytorch_utils import Conv1D

from fedsim.models import Model
from fedsim.models.families._base import Layer
from fedsim.models.families._block import PreNormBlock
from fedsim.models.families._decoder import Decoder


class Gpt2(Decoder):
    model_types = ("gpt2",)
    prefix = "transformer"
    words = "wte"
    positions = "wpe"
    embedding_norm = "h.0.ln_1"
    embedding_dropout = "drop"
    layers = "h"
    layer_parts = Layer(
        query="attn.c_attn",
        key="attn.c_attn",
        value="attn.c_attn",
        attention_output="attn.c_proj",
        attention_norm="ln_1",
        expand="mlp.c_fc",
        activation="mlp.act",
        contract="mlp.c_proj",
        output_norm="ln_2",
    )
    token_head = "classifier"
    block = PreNormBlock
    linear_layers = (torch.nn.Linear, Conv1D)
    transposes_weights = True

    def plain_layers(self, model: Model) -> int:
        config = vars(model.config)
        is_plain = config["scale_attn_weights"] and not config["scale_attn_by_inverse_layer_idx"]
        return super().plain_layers(model) if is_plain else 0

    def attention_dropout(self, attention: torch.nn.Module) -> torch.nn.Module:
        return cast(torch.nn.Module, attention.attn_dropout)
