"""Pretrained language models, which attacks use as a prior on text, and defenses to find identifiers."""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from fedsim.base.errors import InputError
from fedsim.models import Model, Tokenizer
from fedsim.models.checkpoints import load_weights, refuse_random
from fedsim.models.hub import load_model_config, load_tokenizer


def load_language_model(name: str) -> tuple[Model, Tokenizer, bool]:
    """A model, its tokenizer, and whether it is masked rather than causal.

    Args:
        name: A folder or a hub name.
    """
    tokenizer = load_tokenizer(name)
    masked = load_model_config(name).model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    kind = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    loaded = load_weights(kind, name)
    refuse_random(name, loaded, list(loaded.random), " Give a language model that has its head.")
    return loaded.model, tokenizer, masked


def load_token_classifier(name: str) -> tuple[Model, Tokenizer]:
    """A model that tags tokens, with its trained head, and its tokenizer.

    Args:
        name: A folder or a hub name.
    """
    tokenizer, loaded = load_tokenizer(name), load_weights(transformers.AutoModelForTokenClassification, name)
    refuse_random(name, loaded, list(loaded.random), " Give a model that was trained to tag tokens.")
    if not any(each.endswith("ForTokenClassification") for each in loaded.model.config.architectures or ()):
        raise InputError(f"'{name}' was not trained to tag tokens.")
    return loaded.model, tokenizer
