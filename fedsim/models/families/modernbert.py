"""ModernBERT."""

import torch
from torch import Tensor

from fedsim.models import Model
from fedsim.models.families._base import Family, Head, Layer
from fedsim.models.families._block import Block


class _Block(Block):
    """Rotary positions, a sliding window in some layers, and a gated feed-forward block."""

    def __init__(self, family: Family, model: Model, index: int) -> None:
        super().__init__(family, model, index)
        self._rotary, self._kind = (
            model.base_model.get_submodule("rotary_emb"),
            model.config.layer_types[index],
        )
        self._window = model.config.sliding_window if self._kind == "sliding_attention" else None
        self._projected: tuple[Tensor, list[Tensor]] | None = None

    def queries(self, hidden: Tensor) -> Tensor:
        return self._project(hidden)[0]

    def keys_and_values(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        _, keys, values = self._project(hidden)
        return keys, values

    def scores(self, queries: Tensor, keys: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        turned = self._turned(queries, query_positions), self._turned(keys, key_positions)
        scores = super().scores(*turned, query_positions, key_positions)
        if self._window is None:
            return scores
        return scores.masked_fill((query_positions[:, None] - key_positions).abs() > self._window, -torch.inf)

    def feed_forward(self, hidden: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden + self.attention_output(attended)
        inner, gate = self.expand(self.output_norm(hidden)).chunk(2, -1)
        return hidden, self.activation(inner) * gate

    def output(self, hidden: Tensor, activations: Tensor) -> Tensor:
        return hidden + self.contract(activations)

    def _project(self, hidden: Tensor) -> list[Tensor]:
        """One product serves both callers."""
        if self._projected is None or self._projected[0] is not hidden:
            parts = self.query(self.attention_norm(hidden)).chunk(3, -1)
            self._projected = hidden, list(map(self.split, parts))
        return self._projected[1]

    def _turned(self, rows: Tensor, positions: Tensor) -> Tensor:
        cosines, sines = self._rotary(rows, positions[None], self._kind)
        first, second = rows.chunk(2, -1)
        return rows * cosines + torch.cat([-second, first], -1) * sines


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
