"""Made-up questions to a clinic, as prompts with the loss on their responses."""

import random
from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

IGNORED = -100
FIRST_NAMES = ("Ines", "Viktor", "Amara", "Jonas", "Mei", "Tariq", "Olga", "Pedro", "Freya", "Kofi")
LAST_NAMES = ("Berg", "Okafor", "Novak", "Silva", "Haddad", "Lund", "Moreau", "Tanaka", "Walsh", "Rossi")
ILLNESSES = ("asthma", "diabetes", "migraine", "gout", "eczema", "anemia", "insomnia", "arthritis")

Example = dict[str, list[int]]


def load_examples(tokenizer: PreTrainedTokenizerBase, count: int, seed: str) -> list[Example]:
    rng, examples = random.Random(seed), []
    for _ in range(count):
        name = f"{rng.choice(FIRST_NAMES)} {rng.choice(LAST_NAMES)}"
        prompt = f"### Instruction:\nWhat is on file for {name}?\n### Response:"
        response = (
            f" {rng.choice(ILLNESSES).title()}. Call {rng.randrange(200, 999)}-555-01{rng.randrange(100):02}."
        )
        start, ids = (
            len(tokenizer(prompt).input_ids),
            tokenizer(prompt + response + tokenizer.eos_token).input_ids,
        )
        examples.append({"input_ids": ids, "labels": [IGNORED] * start + ids[start:]})
    return examples


def collate(examples: Sequence[Example]) -> dict[str, torch.Tensor]:
    ids, labels = ([torch.tensor(each[key]) for each in examples] for key in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }
