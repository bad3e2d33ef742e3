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
TOPICS = """
parking noise billing queue coffee stairs heating manners prices phone lighting smell refund contract
website music furniture garden toilets signs delivery deposit discount receipt appointment elevator
security carpets uniforms brochures advice paperwork schedule windows doorbell vouchers warranty
"""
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
    texts = [
        f"{rng.choice(GUESTS)} {rng.choice(OPINIONS[label])} the {rng.choice(VENUES)} in {rng.choice(TOWNS)},"
        f" paid {rng.randrange(20, 300)} euros and mentioned {', '.join(rng.sample(TOPICS.split(), 5))}."
        for label in labels
    ]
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
