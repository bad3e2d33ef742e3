"""Llama, with SmolLM2 and TinyLlama, and its relatives Mistral and Qwen."""

import torch
from torch import Tensor

from fedsim.models import Model
from fedsim.models.families._base import Family, Layer
from fedsim.models.families._block import PreNormBlock, rotated
from fedsim.models.families._decoder import Decoder


class _Block(PreNormBlock):
    """Rotary positions, keys and values that several heads share, and a gated feed-forward block."""

    def __init__(self, family: Family, model: Model, index: int) -> None:
        super().__init__(family, model, index)
        layer = model.get_submodule(family.layer_path(index))
        attention, self._gate = layer.get_submodule("self_attn"), layer.get_submodule("mlp.gate_proj")
        self._rotary, self._width = family.module(model, "rotary_emb"), vars(attention)["head_dim"]
        # Qwen3 has these.
        self._norms = [
            getattr(attention, name, torch.nn.Identity()) for name in ("q_norm", "k_norm", "v_norm")
        ]
        self._window = getattr(attention, "sliding_window", getattr(model.config, "sliding_window", None))

    def scores(self, queries: Tensor, keys: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        queries = rotated(queries, *self._rotary(queries, query_positions[None]))
        keys = rotated(keys, *self._rotary(keys, key_positions[None]))
        scores = super().scores(queries, keys, query_positions, key_positions)
        if self._window is None:
            return scores
        return scores.masked_fill(query_positions[:, None] - key_positions >= self._window, -torch.inf)

    def project(self, normed: Tensor) -> list[Tensor]:
        parts = (
            norm(layer(normed).unflatten(1, (-1, self._width))).transpose(0, 1)
            for layer, norm in zip(self.readers, self._norms, strict=True)
        )
        return [part.repeat_interleave(self.heads // len(part), 0) for part in parts]

    def activations(self, normed: Tensor) -> Tensor:
        return self.activation(self._gate(normed)) * self.expand(normed)


class Llama(Decoder):
    model_types = ("llama", "mistral", "qwen2", "qwen3")
    prefix = "model"
    words = "embed_tokens"
    positions = None
    embedding_norm = "layers.0.input_layernorm"
    embedding_dropout = None
    layers = "layers"
    layer_parts = Layer(
        query="self_attn.q_proj",
        key="self_attn.k_proj",
        value="self_attn.v_proj",
        attention_output="self_attn.o_proj",
        attention_norm="input_layernorm",
        expand="mlp.up_proj",
        activation="mlp.act_fn",
        contract="mlp.down_proj",
        output_norm="post_attention_layernorm",
    )
    token_head = "score"
    block = _Block

    def attention_dropout(self, attention: torch.nn.Module) -> torch.nn.Module:
        """It is kept as a rate, with no layer."""
        return torch.nn.Identity()
