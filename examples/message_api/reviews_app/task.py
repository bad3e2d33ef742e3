"""The model, the data and the training loop."""

import random

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding, PreTrainedModel

GUESTS = ("Ines", "Viktor", "Amara", "Jonas", "Mei", "Tariq", "Olga", "Pedro")
PLACES = ("hotel in Porto", "clinic on Mill Lane", "garage near Leeds", "dentist in Graz")
OPINIONS = (
    ("was overcharged by the", "will never return to the", "waited three hours at the"),
    ("warmly recommends the", "was delighted with the", "felt at home at the"),
)


def get_model(name: str) -> PreTrainedModel:
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)


def load_batch(name: str, size: int, seed: str) -> BatchEncoding:
    """Made-up reviews."""
    rng = random.Random(seed)
    labels = [rng.randrange(2) for _ in range(size)]
    texts = [f"{rng.choice(GUESTS)} {rng.choice(OPINIONS[label])} {rng.choice(PLACES)}." for label in labels]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    batch["labels"] = torch.tensor(labels)
    return batch


def train_step(model: PreTrainedModel, batch: BatchEncoding, lr: float) -> None:
    optimizer = torch.optim.SGD(model.train().parameters(), lr=lr)
    model(**batch).loss.backward()
    optimizer.step()


@torch.no_grad()
def accuracy(model: PreTrainedModel, batch: BatchEncoding) -> float:
    return float((model.eval()(**batch).logits.argmax(1) == batch["labels"]).float().mean())
