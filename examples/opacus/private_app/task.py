"""The model, the data and the private training loop."""

import random

import torch
from flwr.app import UserConfig
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

GUESTS = ("Ines", "Viktor", "Amara", "Jonas", "Mei", "Tariq", "Olga", "Pedro", "Hanna", "Ravi")
VENUES = ("hotel", "clinic", "garage", "dentist", "pharmacy", "bank", "gym", "nursery")
TOWNS = ("Porto", "Leeds", "Graz", "Lyon", "Turin", "Cork", "Bergen", "Ghent")
MONTHS = ("January", "March", "April", "June", "August", "October", "November")
OPINIONS = (("was overcharged by", "waited hours at"), ("warmly recommended", "felt at home at"))


def get_model(name: str) -> PreTrainedModel:
    """No seed is set here: Opacus draws its noise from torch's generator, and it must stay secret."""
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    # Opacus needs a row for each record in every layer that trains, which the positions lack.
    model.base_model.embeddings.requires_grad_(False)
    return model


def load_reviews(name: str, count: int, seed: str) -> TensorDataset:
    """Made-up reviews."""
    rng = random.Random(seed)
    labels = [rng.randrange(2) for _ in range(count)]
    parts = [(GUESTS, OPINIONS[label], VENUES, TOWNS, MONTHS) for label in labels]
    texts = ["{} {} the {} in {} last {}.".format(*map(rng.choice, each)) for each in parts]
    encoded = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    return TensorDataset(encoded.input_ids, encoded.attention_mask, torch.tensor(labels))


def train_epoch(model: PreTrainedModel, reviews: TensorDataset, config: UserConfig) -> torch.nn.Module:
    """Returns Opacus's wrapper, whose tensors' names begin with `_module.`."""
    private, optimizer, loader = PrivacyEngine().make_private(
        module=model.train(),
        optimizer=torch.optim.Adam([each for each in model.parameters() if each.requires_grad], config["lr"]),
        data_loader=DataLoader(reviews, config["batch-size"]),
        noise_multiplier=config["noise-multiplier"],
        max_grad_norm=config["max-grad-norm"],
    )
    for ids, mask, labels in loader:
        optimizer.zero_grad()
        private(input_ids=ids, attention_mask=mask, labels=labels).loss.backward()
        optimizer.step()
    return private


@torch.no_grad()
def accuracy(model: PreTrainedModel, reviews: TensorDataset) -> float:
    ids, mask, labels = reviews.tensors
    logits = model.eval()(input_ids=ids, attention_mask=mask, labels=labels).logits
    return float((logits.argmax(1) == labels).float().mean())
