"""What fedsim uses of transformers' objects, whose own types are resolved at run time."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn


class ModelConfig(Protocol):
    """A model's config.json. Only some families have the keys in the second group."""

    model_type: str
    name_or_path: str
    architectures: list[str] | None
    is_encoder_decoder: bool
    problem_type: str | None
    num_labels: int
    id2label: dict[int, str]
    vocab_size: int
    pad_token_id: int
    eos_token_id: int | list[int] | None
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    initializer_range: float

    inner_group_num: int
    num_hidden_groups: int
    layer_types: list[str]
    sliding_window: int

    def save_pretrained(self, save_directory: str | Path) -> None: ...


class Tokenizer(Protocol):
    """A transformers tokenizer."""

    model_max_length: int
    chat_template: str | None
    all_special_ids: list[int]
    cls_token_id: int
    sep_token_id: int
    mask_token_id: int
    pad_token_id: int
    unk_token_id: int | None
    bos_token_id: int | None
    eos_token_id: int | None

    def __len__(self) -> int: ...

    # The result's fields follow the options.
    def __call__(self, text: str | Sequence[str], **options: object) -> Any: ...

    def tokenize(self, text: str) -> list[str]: ...

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str: ...

    def get_vocab(self) -> dict[str, int]: ...

    def convert_ids_to_tokens(self, ids: Sequence[int]) -> list[str]: ...

    def save_pretrained(self, save_directory: str | Path) -> object: ...


if TYPE_CHECKING:

    class Model(nn.Module):
        """A transformers model with a head. At run time, the name stands for `torch.nn.Module`."""

        config: ModelConfig
        device: torch.device
        base_model: "Model"

        def resize_token_embeddings(self, size: int, mean_resizing: bool = True) -> object: ...

        def get_input_embeddings(self) -> nn.Embedding: ...

        def get_output_embeddings(self) -> nn.Linear | None: ...

        def num_parameters(self, exclude_embeddings: bool = False) -> int: ...

        def set_attn_implementation(self, attn_implementation: str) -> None: ...

        def tie_weights(self) -> None: ...

else:
    Model = nn.Module
