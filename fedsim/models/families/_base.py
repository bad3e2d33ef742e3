"""What a model family must say about itself."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import NamedTuple, cast

import torch

from fedsim.base.errors import InputError, suggest
from fedsim.data.tasks import Task
from fedsim.models import Model, ModelConfig, Tokenizer
from fedsim.models.families._block import Block
from fedsim.models.hub import quietly
from fedsim.models.names import is_adapter_tensor, without_adapter

# In the config of a model that is given segment ids: the token that ends a pair's first text.
_SEPARATOR = "first_segment_ends_with"


class Layer(NamedTuple):
    """The paths of a transformer layer's modules."""

    query: str
    key: str
    value: str
    attention_output: str
    attention_norm: str
    # The feed-forward block.
    expand: str
    activation: str
    contract: str
    output_norm: str


class Head(NamedTuple):
    """A family's `sequence_head`.

    Args:
        hidden, output: The paths of its two linear layers. `hidden` is empty where it has only one.
        activation, norm: The activation between them, and the path of any norm after that.
    """

    hidden: str
    activation: str
    output: str
    norm: str | None = None


class Family(ABC):
    """Where a kind of model keeps its parts, such as `word_table` and `layer(0).query`. [Its
    members](models.md#adding-a-family).
    """

    # The values of `model_type` in config.json.
    model_types: tuple[str, ...]
    # The attribute under which a model with a head holds the encoder.
    # That word stands for a decoder's layers too.
    prefix: str

    # Paths within the encoder. None where the family has no such part.
    embeddings: str
    words: str
    positions: str | None
    token_types: str | None
    embedding_norm: str
    embedding_dropout: str | None
    # What widens embeddings that are narrower than the layers.
    embedding_projection: str | None = None
    # A table of relative positions.
    relative_positions: str | None = None
    layers: str
    # Paths within one of `layers`.
    layer_parts: Layer
    # Paths within the whole model.
    sequence_head: Head
    token_head: str
    # The names of the modules that hold a head of any task, the encoder's pooler among them.
    head_modules: tuple[str, ...]
    # The name of the tensor that turns states into words, where it counts as part of the pretrained model.
    output_table: str | None = None

    # How a layer computes, so that attacks can run it by themselves. None where that is not known.
    block: type[Block] | None
    # Whether a token attends only to those before it.
    is_causal: bool = False
    linear_layers: tuple[type[torch.nn.Module], ...] = (torch.nn.Linear,)
    # Whether the weights in `layers` have the axes (input, output), unlike those of `nn.Linear`.
    transposes_weights: bool = False
    # These three say which fast paths of `dp_sgd` and gradient matching hold for the family.
    # Whether one layer's weights serve at several depths.
    shares_layers: bool = False
    # Whether every trained layer sees one row for each record. A table of relative positions does not.
    has_batch_axis: bool = True
    # Whether the model reads a mask with four axes as a term to add to all attention scores.
    takes_additive_mask: bool = True

    @abstractmethod
    def first_position(self, model: Model) -> int:
        """The position id of a record's first token."""

    def check_task(self, config: ModelConfig, task: Task) -> None:
        if task.is_causal:
            raise InputError(
                f"`task: {task.name}` needs a decoder, such as distilbert/distilgpt2, and a"
                f" {config.model_type} model is an encoder. Set `model`, or `task: mlm`."
            )

    def fit_config(self, config: ModelConfig, task: Task) -> None:  # noqa: B027
        """Add what a pretrained model's config lacks for this task."""

    def check_prompt(self, task: Task) -> None:  # noqa: B027
        """Raise `InputError` if prompt tuning would go wrong on this task."""

    def longest_input(self, model: Model) -> int:
        return model.config.max_position_embeddings - self.first_position(model) - self.virtual_tokens(model)

    def virtual_tokens(self, model: Model) -> int:
        """How many positions a learnt prompt or prefix takes before each record."""
        adapters = getattr(model, "peft_config", {}).values()
        return sum(getattr(adapter, "num_virtual_tokens", 0) for adapter in adapters)

    def inputs(self, model: Model, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        """Positions are spelt out for each record: per-record gradients need a batch axis on every layer."""
        positions = torch.arange(mask.shape[1], device=mask.device) + self.first_position(model)
        return {"attention_mask": mask, "position_ids": positions.expand_as(mask).contiguous()}

    def cache_argument(self, model: Model) -> str | None:
        """The keyword for a cache of keys and values, which transformers has renamed."""
        known = inspect.signature(model.base_model.forward).parameters
        return next((name for name in ("cache", "past_key_values") if name in known), None)

    def segments(self, model: Model, ids: torch.Tensor) -> torch.Tensor | None:
        """The tokenizer's `token_type_ids` for rows of ids. None unless `set_segments` has turned them on."""
        if (separator := getattr(model.config, _SEPARATOR, None)) is None:
            return None
        is_separator = (ids == separator).long()
        earlier = is_separator.cumsum(-1) - is_separator
        return ((earlier > 0) & (earlier < is_separator.sum(-1, keepdim=True))).long()

    def set_segments(self, config: ModelConfig, tokenizer: Tokenizer | None) -> None:
        """Give pairs the segment ids that `tokenizer` gives, if the model reads any. None turns them off.

        The config holds the setting, so it is saved with the model and its captures.
        """
        vars(config).pop(_SEPARATOR, None)
        if tokenizer is None or not self.token_types or getattr(config, "type_vocab_size", 0) < 2:
            return
        pair = tokenizer("a", text_pair="a")
        if not any(types := pair.get("token_type_ids", ())):
            return
        first = pair.input_ids.index(tokenizer.sep_token_id) + 1
        if types != [0] * first + [1] * (len(types) - first) or pair.input_ids[-1] != tokenizer.sep_token_id:
            raise InputError(
                f"The tokenizer gives a pair the segment ids {types}, which fedsim cannot derive."
            )
        setattr(config, _SEPARATOR, tokenizer.sep_token_id)

    def set_attention(self, model: Model, implementation: str) -> None:
        """A family with attention of its own keeps that, without transformers' warning."""
        with quietly():
            model.set_attn_implementation(implementation)

    def plain_layers(self, model: Model) -> int:
        """How many of the first layers compute as `block` does."""
        return model.config.num_hidden_layers if self.block else 0

    def record_dropouts(self, model: Model) -> list[torch.nn.Dropout]:
        """The dropout layers that draw a mask for each record."""
        return [layer for layer in model.modules() if isinstance(layer, torch.nn.Dropout)]

    def attention_dropout(self, attention: torch.nn.Module) -> torch.nn.Module:
        """The layer that drops the weights of this attention module."""
        return cast(torch.nn.Module, attention.dropout)

    @property
    def lora_targets(self) -> tuple[str, ...]:
        """What LoRA adapts by default: the query and value projections."""
        paths = (self.layer_parts.query, self.layer_parts.value)
        return tuple(dict.fromkeys(path.rpartition(".")[2] for path in paths))

    def check_lora_targets(self, model: Model, targets: Collection[str]) -> None:
        """peft passes over a misspelt name as long as another one matches."""
        modules = dict(model.named_modules())
        for target in targets:
            if not any(f".{name}".endswith(f".{target}") for name in modules):
                linear = [name for name, layer in modules.items() if isinstance(layer, self.linear_layers)]
                known = {name.rpartition(".")[2] for name in linear}
                raise ValueError(f"lora finds no module '{target}'. {suggest(target, known)}")

    def path(self, within_encoder: str) -> str:
        return f"{self.prefix}.{within_encoder}"

    def module(self, model: Model, within_encoder: str) -> torch.nn.Module:
        return model.base_model.get_submodule(within_encoder)

    def embedding_layers(self, model: Model) -> list[torch.nn.Module]:
        return [self.module(model, self.embeddings)]

    def head_tensors(self, model: Model) -> list[torch.nn.Parameter]:
        """Those that train beside an adapter."""
        in_encoder = {id(tensor) for tensor in model.base_model.parameters()}
        return [
            tensor
            for name, tensor in model.named_parameters()
            if id(tensor) not in in_encoder and without_adapter(name) != self.output_table
        ]

    def has_module(self, model: Model, within_encoder: str | None) -> bool:
        try:
            return bool(within_encoder) and self.module(model, str(within_encoder)) is not None
        except AttributeError:
            return False

    def layer(self, index: int) -> Layer:
        """With paths within the whole model."""
        return Layer(*(f"{self.layer_path(index)}.{part}" for part in self.layer_parts))

    def layer_path(self, index: int) -> str:
        return self.path(f"{self.layers}.{index}")

    @property
    def word_table(self) -> str:
        """The name of the word embeddings' tensor."""
        return self.path(f"{self.words}.weight")

    @property
    def position_table(self) -> str | None:
        return self.positions and self.path(f"{self.positions}.weight")

    @property
    def relative_table(self) -> str | None:
        return self.relative_positions and self.path(f"{self.relative_positions}.weight")

    def is_embedding_table(self, name: str) -> bool:
        """Whether a batch touches only the rows of this tensor that it looks up."""
        tables = (self.words, self.positions, self.token_types)
        return any(name == self.path(f"{table}.weight") for table in tables if table)

    def has_no_gradient(self, name: str) -> bool:
        """Softmax ignores a key's bias, so its gradient is rounding error."""
        return without_adapter(name).endswith(f".{self.layer_parts.key}.bias")

    def is_in_layers(self, name: str) -> bool:
        """Whether the tensor belongs to one of `layer_parts`."""
        return name.startswith(self.path(self.layers)) and any(
            f".{part}." in name for part in self.layer_parts
        )

    def as_linear(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A weight or its gradient with the axes (output, input). Applied twice, it changes nothing."""
        is_turned = self.transposes_weights and tensor.dim() == 2 and not is_adapter_tensor(name)
        return tensor.T if is_turned and self.is_in_layers(name) else tensor

    def is_in_adapter(self, name: str) -> bool:
        return is_adapter_tensor(name)

    def is_in_encoder(self, name: str) -> bool:
        return name.startswith(f"{self.prefix}.")

    def is_in_head(self, name: str) -> bool:
        return not set(self.head_modules).isdisjoint(name.split("."))

    def output_layer(self, names: Collection[str]) -> str | None:
        """The path of the layer that gives the logits, if one of its tensors is among `names`."""
        for path in (self.sequence_head.output, self.token_head):
            if f"{path}.weight" in names or f"{path}.bias" in names:
                return path
        return None

    def last_norm(self, names: Collection[str]) -> str | None:
        """The name of the scale of the last norm before the head, if it is among `names`."""
        scales = [name for name in names if name.endswith(f".{self.layer_parts.output_norm}.weight")]
        return scales[-1] if scales else None
