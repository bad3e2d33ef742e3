"""Prompt and prefix tuning on a model that keeps its class, its tensors' names and the shape of its logits.

peft wraps the model for these methods. Here peft's encoder of the virtual tokens becomes a part of the model,
and hooks put those tokens before each record as the wrapper does.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from fedsim.base.errors import InputError
from fedsim.data.encoding import IGNORED
from fedsim.models import Model
from fedsim.models.building import task_of
from fedsim.models.families import family_of

_Call = tuple[tuple[Any, ...], dict[str, Any]]


def add_prompt(model: Model, config: Any) -> None:
    """Prompt or prefix tuning, in place. The encoder is frozen, and the virtual tokens and the head train.

    Args:
        model: Without an adapter.
        config: peft's `PromptTuningConfig` or `PrefixTuningConfig`.
    """
    import peft

    if _is_prefix(config) and family_of(model.config).cache_argument(model) is None:
        raise InputError(
            f"Prefix tuning needs a cache of keys and values, which a {model.config.model_type} model lacks."
        )
    if not _is_prefix(config):
        family_of(model.config).check_prompt(task_of(model))
        # peft takes the layers' width, and some families have narrower embeddings.
        config.token_dim = config.token_dim or model.get_input_embeddings().embedding_dim
    # With a task type, peft would train a copy of the head.
    config.task_type, config.modules_to_save, config.inference_mode = None, None, False
    wrapper = peft.PeftModel(model, config)
    model.requires_grad_(False)
    for tensor in family_of(model.config).head_tensors(model):
        tensor.requires_grad_(True)
    model.prompt_encoder, model.peft_config = wrapper.prompt_encoder, wrapper.peft_config
    model.register_forward_pre_hook(_with_virtual_tokens, with_kwargs=True)
    if not _is_prefix(config) and task_of(model).per_token:
        model.register_forward_hook(_without_virtual_tokens)


def _is_prefix(config: Any) -> bool:
    return bool(config.peft_type == "PREFIX_TUNING")


def _with_virtual_tokens(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
    named = {**dict(zip(inspect.signature(model.forward).parameters, args, strict=False)), **kwargs}
    inputs = {name: value for name, value in named.items() if value is not None}
    config, tokens = (
        model.peft_config["default"],
        inputs["input_ids" if "input_ids" in inputs else "inputs_embeds"],
    )
    count = config.num_virtual_tokens
    # A row for each record, since per-record gradients need a batch axis.
    places = torch.arange(count, device=tokens.device).repeat(len(tokens), 1)
    learnt = model.prompt_encoder["default"](places)
    if (mask := inputs.get("attention_mask")) is not None:
        inputs["attention_mask"] = F.pad(mask, (count, 0), value=1)
    if "position_ids" in inputs:
        inputs["position_ids"] = inputs["position_ids"].expand(len(tokens), -1) + count
    if _is_prefix(config):
        by_head = learnt.view(*places.shape, 2 * config.num_layers, config.num_attention_heads, -1)
        cache = transformers.DynamicCache(by_head.permute(2, 0, 3, 1, 4).split(2))
        return (), {**inputs, str(family_of(model.config).cache_argument(model)): cache}
    words = model.get_input_embeddings()(inputs.pop("input_ids")) if "input_ids" in inputs else tokens
    inputs["inputs_embeds"] = torch.cat([learnt.to(words.dtype), words], 1)
    if "position_ids" in inputs:
        first = family_of(model.config).first_position(model)
        inputs["position_ids"] = torch.cat([places + first, inputs["position_ids"]], 1)
    if "token_type_ids" in inputs:
        inputs["token_type_ids"] = F.pad(inputs["token_type_ids"], (count, 0))
    if "labels" in inputs and task_of(model).per_token:
        inputs["labels"] = F.pad(inputs["labels"], (count, 0), value=IGNORED)
    return (), inputs


def _without_virtual_tokens(model: Any, args: object, output: Any) -> Any:
    output["logits"] = output.logits[:, model.peft_config["default"].num_virtual_tokens :].contiguous()
    return output
