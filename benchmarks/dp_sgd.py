"""Accuracy of MiniLM on Rotten Tomatoes under `dp_sgd`, and without it.

python -m benchmarks.dp_sgd DATA SPLIT RECIPE... [--epsilon 8 3] [--draws 1]

DATA holds rotten_tomatoes/ and sst2/. A recipe is TUNING,LR,EPOCHS,STEPS_PER_EPOCH and perhaps
a clipping norm, as in biases,0.01,4,4,0.1. Without --epsilon it trains without privacy.
"""

import argparse
import itertools
import math
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.head_splits import HELD_OUT, TUNING
from defenses.dp_sgd import DpSgd
from fedsim import AgreedModel, Client, Record, Training, trained_tensors
from fedsim.client.round import ClientRound
from fedsim.config.schema import PluginEntry
from fedsim.data.encoding import Encoded, encode
from fedsim.data.records import with_ids
from fedsim.training.batches import draw_records
from fedsim.training.evaluation import evaluate

MODEL, TASK, LABELS = "sentence-transformers/all-MiniLM-L6-v2", "classification", ("negative", "positive")
MAX_LENGTH = 32
TUNED_ON = 500
TUNINGS: dict[str, dict[str, object]] = {
    "encoder": {"name": "freeze_embeddings"},
    "biases": {"name": "biases_only"},
    "lora": {"name": "lora", "freeze_a": True},
}


class Recipe(NamedTuple):
    tuning: str
    lr: float
    epochs: int
    steps_per_epoch: int
    max_grad_norm: float = 1.0

    @classmethod
    def parse(cls, text: str) -> "Recipe":
        tuning, lr, epochs, steps, *norm = text.split(",")
        return cls(tuning, float(lr), int(epochs), int(steps), *map(float, norm))


def accuracy(
    recipe: Recipe, epsilon: float | None, train: list[Record], test: list[Record], seed: int
) -> float:
    """After one client's one round, with Adam and without dropout."""
    tunings = (PluginEntry.model_validate(TUNINGS[recipe.tuning]),)
    plan = AgreedModel(name=MODEL, task=TASK, language="en", labels=LABELS, tunings=tunings, seed=seed)
    model, tokenizer = plan.build(), plan.tokenizer()
    trained_on, tested_on = (
        encode(part, tokenizer, task=TASK, labels=LABELS, max_length=MAX_LENGTH) for part in (train, test)
    )
    size = math.ceil(len(train) / recipe.steps_per_epoch)
    training = Training(
        upload="weights",
        batch_size=size,
        steps=recipe.epochs * math.ceil(len(train) / size),
        sampling="epochs",
        optimizer="adam",
        lr=recipe.lr,
        dropout=0,
    )

    def batches(settings: Training) -> list[list[Encoded]]:
        drawn = draw_records([record.person for record in train], settings, 1, seed)
        return [[trained_on[place] for place in batch] for batch in drawn]

    private = DpSgd(target_epsilon=epsilon, max_grad_norm=recipe.max_grad_norm)
    client, defenses = Client("a", 0).holding(train), [("dp_sgd", private)] if epsilon else []
    ClientRound(model, batches, training, client, seed, defenses).answer(trained_tensors(model))
    return evaluate(model, tested_on, TASK, LABELS).score or 0.0


def records(data: Path, name: str) -> tuple[list[Record], list[Record]]:
    """For training and testing. SST-2's sentences serve for tuning, and enlarge the largest split."""
    sst2 = TUNING["sst2"](data)
    others = [*sst2.train[0], *sst2.test]
    if name == "tuning":
        return with_ids(others[:TUNED_ON]), others[TUNED_ON:]
    split = HELD_OUT["reviews-600" if name == "largest" else name](data)
    return with_ids(split.train[0] + (others if name == "largest" else [])), split.test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("split", choices=["tuning", "reviews-250", "reviews-600", "largest"])
    parser.add_argument("recipes", type=Recipe.parse, nargs="+")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[None])
    parser.add_argument("--draws", type=int, default=1)
    asked = parser.parse_args()
    train, test = records(asked.data, asked.split)
    for recipe, epsilon, seed in itertools.product(asked.recipes, asked.epsilon, range(asked.draws)):
        start = time.process_time()
        score = accuracy(recipe, epsilon, train, test, seed)
        seconds = time.process_time() - start
        print(
            f"{len(train)} reviews, {recipe}, epsilon {epsilon}, draw {seed}: {score:.1f} in {seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
