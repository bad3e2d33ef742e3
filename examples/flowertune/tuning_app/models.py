"""The model, and the settings that it trains with."""

from collections.abc import Mapping
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, TrainingArguments


def get_model(config: Mapping[str, Any]) -> PeftModel:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(config["model-name"], dtype=torch.float32)
    lora = LoraConfig(
        r=config["lora-rank"], lora_alpha=config["lora-alpha"], lora_dropout=0.075, task_type="CAUSAL_LM"
    )
    return get_peft_model(base, lora)


def training_arguments(config: Mapping[str, Any]) -> TrainingArguments:
    return TrainingArguments(
        per_device_train_batch_size=config["batch-size"],
        max_steps=config["steps"],
        learning_rate=config["lr"],
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
