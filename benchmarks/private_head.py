"""What `private_head` learns on real data, at several budgets.

    python -m benchmarks.private_head DATA [NAME ...] [--epsilons 8 3] [--draws 3] [--tuning]

DATA holds the files that benchmarks/head_splits.py names. Each round is the shipped client round, and the
server's mean is FedAvg's. The encoder's output is shared among the draws.
"""

import argparse
import functools
import statistics
from pathlib import Path
from unittest import mock

import torch

from benchmarks.head_splits import HELD_OUT, TUNING, Split
from defenses.private_head import PrivateHead
from fedsim import AgreedModel, Client, Tensors, Training, trained_tensors
from fedsim.client.round import ClientRound, load_weights
from fedsim.config.schema import PluginEntry
from fedsim.data.encoding import Encoded, encode
from fedsim.training.evaluation import Tally, evaluate

MODELS = {"en": "sentence-transformers/all-MiniLM-L6-v2", "zh": "google-bert/bert-base-chinese"}
MAX_LENGTH = 256


def _one_batch(records: list[Encoded], training: Training) -> list[list[Encoded]]:
    return [records]


class Federation:
    def __init__(self, split: Split) -> None:
        self.plan = plan = AgreedModel(
            name=MODELS[split.language],
            task=split.task,
            language=split.language,
            labels=tuple(split.labels),
            tunings=(PluginEntry(name="private_head"),),
        )
        self.model = plan.build()
        self.first = {name: tensor.detach().clone() for name, tensor in trained_tensors(self.model).items()}
        *self.clients, self.test = (
            encode(records, plan.tokenizer(), task=plan.task, labels=plan.labels, max_length=MAX_LENGTH)
            for records in (*split.train, split.test)
        )
        self.features: list[Tensors] = [{} for _ in self.clients]
        self.test_states: dict[bytes, torch.Tensor] = {}
        self.encoder = self.model.base_model.forward

    def train(self, epsilon: float | None, draw: int) -> Tally:
        defense = functools.partial(
            PrivateHead, target_epsilon=epsilon, noise_multiplier=None if epsilon else 0
        )
        rounds = int(str(defense().run_defaults({"task": self.plan.task})["rounds"]))
        weights, states, total = self.first, list(self.features), sum(map(len, self.clients))
        for number in range(1, rounds + 1):
            mean = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
            for place, records in enumerate(self.clients):
                work = ClientRound(
                    self.model,
                    functools.partial(_one_batch, records),
                    Training(upload="weights"),
                    Client(str(place), len(records), number, rounds, model=self.plan),
                    seed=draw * len(self.clients) + place,
                    defenses=[("private_head", defense())],
                    state=states[place],
                )
                for name, tensor in work.answer(weights).tensors.items():
                    mean[name] += tensor * len(records) / total
                states[place] = work.state
            weights = mean
        # A later draw starts again at round 1, where nothing but the features is read.
        self.features = states
        load_weights(self.model, weights)
        with mock.patch.object(self.model.base_model, "forward", self._encode_once):
            return evaluate(self.model, self.test, self.plan.task, self.plan.labels)

    def _encode_once(self, input_ids: torch.Tensor, **inputs: object) -> list[torch.Tensor]:
        key = input_ids.numpy().tobytes()
        if key not in self.test_states:
            self.test_states[key] = self.encoder(input_ids=input_ids, **inputs)[0]
        return [self.test_states[key]]


def measure(name: str, split: Split, epsilons: list[float], draws: int) -> None:
    federation = Federation(split)
    noiseless = federation.train(None, 0)
    cells = [f"{noiseless.trivial(federation.plan.objective):.1f}", f"{noiseless.score:.1f}"]
    for epsilon in epsilons:
        scores = [federation.train(epsilon, draw).score or 0 for draw in range(draws)]
        cells.append(f"{statistics.mean(scores):.1f} ({min(scores):.0f} to {max(scores):.0f})")
    print(f"| {name} | {sum(map(len, split.train))} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(HELD_OUT))
    parser.add_argument("--epsilons", nargs="*", type=float, default=[8, 3])
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--tuning", action="store_true", help="the data that the recipe was chosen on")
    options = parser.parse_args()
    budgets = " | ".join(f"Epsilon {each:g}" for each in options.epsilons)
    print(f"| Data | Records | Trivial | No noise | {budgets} |")
    for name in options.names or (TUNING if options.tuning else HELD_OUT):
        measure(name, (HELD_OUT | TUNING)[name](options.data), options.epsilons, options.draws)


if __name__ == "__main__":
    main()
