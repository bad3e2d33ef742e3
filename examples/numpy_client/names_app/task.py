"""The model, the data, and the bare arrays that travel."""

import random

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForTokenClassification, AutoTokenizer, BatchEncoding

TAGS = ("O", "B-PER", "I-PER")
FIRST, LAST = (
    ("nora", "felix", "ruth", "ivan", "leila", "oscar"),
    ("berg", "costa", "patel", "weber", "young"),
)
EVENTS = (
    "missed two rent payments in march",
    "was diagnosed with asthma last spring",
    "took leave to care for a parent",
    "lost an appeal over a parking fine",
    "applied for a loan to open a bakery",
)


def get_model(name: str) -> PeftModel:
    torch.manual_seed(0)
    base = AutoModelForTokenClassification.from_pretrained(name, id2label=dict(enumerate(TAGS)))
    return get_peft_model(base, LoraConfig(task_type="TOKEN_CLS", r=8, lora_alpha=16))


def get_weights(model: PeftModel) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in get_peft_model_state_dict(model).values()]


def set_weights(model: PeftModel, arrays: list[np.ndarray]) -> None:
    names = get_peft_model_state_dict(model)
    set_peft_model_state_dict(model, dict(zip(names, map(torch.tensor, arrays), strict=True)))


def load_note(name: str, seed: str) -> BatchEncoding:
    """A made-up note. It opens with a name, and each word's first piece carries a tag."""
    rng = random.Random(seed)
    text = f"{rng.choice(FIRST)} {rng.choice(LAST)} {rng.choice(EVENTS)}"
    note = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    words = note.word_ids()
    tags = [
        -100 if word in (None, words[place - 1]) else {0: 1, 1: 2}.get(word, 0)
        for place, word in enumerate(words)
    ]
    note["labels"] = torch.tensor([tags])
    return note
