"""An encoder or a decoder with a task's head."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from fedsim.base.errors import InputError
from fedsim.base.seeds import derive_seed, seeded
from fedsim.base.tensors import Tensors
from fedsim.data.tasks import Task, find_task, task_for_head, tasks
from fedsim.models import Model, ModelConfig, Tokenizer
from fedsim.models.checkpoints import Loaded, load_weights, refuse_random
from fedsim.models.families import family_of
from fedsim.models.hub import load_model_config
from fedsim.models.names import is_adapter_tensor
from fedsim.models.supported import check_supported


def load_encoder(name: str, task: str, labels: Sequence[str], seed: int, new_head: bool = False) -> Loaded:
    """Only a head may be random, and only where the checkpoint has none for these labels."""
    stored = load_model_config(name)
    check_supported(stored)
    family_of(stored).check_task(stored, find_task(task))
    head_options = {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        "problem_type": find_task(task).problem_type,
    }
    with seeded(derive_seed(seed, "head")):
        loaded = load_weights(
            _auto_class(task), name, attn_implementation="eager", **(head_options if labels else {})
        )
    model, family = loaded.model, family_of(loaded.model.config)
    family.fit_config(model.config, find_task(task))
    head = [key for key in loaded.random if family.is_in_head(key) or not family.is_in_encoder(key)]
    refuse_random(name, loaded, [key for key in loaded.random if key not in head])
    same_labels = not labels or stored.num_labels == len(labels)
    if not new_head and stored.architectures == [type(model).__name__] and same_labels:
        refuse_random(name, loaded, head, " Set `head: new` to train a head.")
    layers = tuple(f"{family.layers}.{index}." for index in range(model.config.num_hidden_layers))
    for key in loaded.unused:
        if is_adapter_tensor(key) or key.removeprefix(f"{family.prefix}.").startswith(layers):
            raise InputError(
                f"'{name}' holds {key}, which a {model.config.model_type} model would leave out. "
                "Save an adapter in a folder of its own, or merge it."
            )
    return loaded


def build_model(name: str, task: str, labels: Sequence[str], seed: int, new_head: bool = False) -> Model:
    """The pretrained model with a head for `labels`. Every party builds the same one from `seed`."""
    model = load_encoder(name, task, labels, seed, new_head).model
    with seeded(derive_seed(seed, "new head")):
        for part in model.children() if new_head else ():
            for layer in part.modules() if part is not model.base_model else ():
                if not isinstance(layer, torch.nn.Linear):
                    continue
                if layer.weight is not model.get_input_embeddings().weight:
                    torch.nn.init.normal_(layer.weight, std=model.config.initializer_range)
                if layer.bias is not None:
                    torch.nn.init.zeros_(layer.bias)
    return model


def blank_model(config: ModelConfig, task: str) -> Model:
    """The architecture alone. Its tensors hold whatever was in memory."""
    with no_init_weights():
        model = _auto_class(task).from_config(config, attn_implementation="eager", trust_remote_code=False)
    model.tie_weights()
    return model.float()


def _auto_class(task: str) -> Any:
    return getattr(transformers, f"AutoModelFor{find_task(task).head}")


def check_tokenizer(tokenizer: Tokenizer, config: ModelConfig) -> None:
    if not 0 < len(tokenizer) <= config.vocab_size:
        raise InputError(
            f"The tokenizer has {len(tokenizer):,} tokens, and the model's vocab_size is"
            f" {config.vocab_size:,}."
        )


def task_of(model: Model) -> Task:
    """The `Task` of a head.

    Args:
        model: `InputError` if no task fits.
    """
    for kind in type(model).__mro__:
        if task := task_for_head(kind.__name__, model.config):
            return task
    raise InputError(
        f"The model is a {type(model).__name__} with {model.config.num_labels} outputs and the problem_type "
        f"{model.config.problem_type}. Its head fits none of the tasks: {', '.join(tasks())}."
    )


def fit_head(model: Model, weights: Tensors) -> None:
    """Give the head the widths that `weights` has. A tampering server may have changed them."""
    family = family_of(model.config)
    for name, layer in model.named_modules():
        sent = weights.get(f"{name}.weight")
        if sent is None or sent.dim() != 2 or not family.is_in_head(name):
            continue
        if sent.shape != layer.weight.shape:
            layer.out_features, layer.in_features = sent.shape
            layer.weight = torch.nn.Parameter(layer.weight.new_empty(sent.shape))
            layer.bias = torch.nn.Parameter(layer.bias.new_empty(len(sent)))
