"""Telling from its config alone whether fedsim can train a model."""

import torch
import transformers
from transformers.models.auto import modeling_auto

from fedsim.base.errors import InputError
from fedsim.models import ModelConfig
from fedsim.models.families import families, family_of


def check_supported(config: ModelConfig) -> None:
    known = sorted(name for family in families() for name in family.model_types)
    if config.model_type not in known and (kind := _other_kind(config)):
        raise InputError(
            f"'{config.name_or_path}' is a {config.model_type} model, {kind}. fedsim audits "
            f"{', '.join(known)}. docs/models.md shows how to add a family."
        )


def _other_kind(config: ModelConfig) -> str | None:
    """None for an encoder that has its word embeddings where BERT has."""
    kind = config.model_type
    if config.is_encoder_decoder:
        return "which is an encoder-decoder"
    generates = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if generates and kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return "a decoder whose family has no file yet"
    if kind not in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        return "which is no text encoder"
    with torch.device("meta"):
        model = transformers.AutoModelForSequenceClassification.from_config(config, trust_remote_code=False)
    family = family_of(config)
    return None if family.has_module(model, family.words) else "an encoder whose family has no file yet"
