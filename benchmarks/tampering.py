"""How well `pooler` recovers features and `fishing` isolates a record.

python -m benchmarks.tampering features|fishing FILE [--model NAME] [--trials N] [--dropout]

FILE has texts with class labels. Its first quarter served for tuning, and the rest is measured.
"""

import argparse
import random
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment

from attacks._head import trained_head
from attacks.fishing import Fishing
from attacks.pooler import Pooler
from attacks.pooler.features import recover_features
from fedsim import Attack, Observation, Training
from fedsim.attack.local_run import LocalRun
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.pipeline import AttackRun
from fedsim.base.progress import untracked
from fedsim.base.tensors import total_norm
from fedsim.config.schema import DEFAULT_MODELS
from fedsim.data.clients import load_clients
from fedsim.data.records import Record
from fedsim.data.source import DataSource
from fedsim.defense.agreed import AgreedModel
from fedsim.models import Model, trained_tensors
from fedsim.store.folder import RunFolder
from fedsim.store.truth import read_truth
from fedsim.training.batches import Batch
from fedsim.workflow.results import update_results


def true_batch(folder: RunFolder, observation: Observation, model: Model) -> Batch:
    truth = read_truth(folder, observation.contributors, observation.round)
    assert truth
    return Batch.of([record.encoded() for record in truth.records], model)


def feature_cosines(folder: RunFolder, observation: Observation) -> list[float]:
    """Between each record's [CLS] state without dropout and the recovered one that it is paired with."""
    model, gradient, states = observation.model(), observation.view().update, []
    model.get_submodule(trained_head(gradient).hidden).register_forward_pre_hook(
        lambda _, given: states.append(given[0])
    )
    with torch.no_grad():
        true_batch(folder, observation, model).logits(model)
    found = recover_features(observation.weights(), gradient, observation.records)
    cosines = (F.normalize(states[0].double(), dim=1) @ found.vectors.T).abs()
    return cosines[linear_sum_assignment(cosines.numpy(), maximize=True)].tolist()


def isolation(folder: RunFolder, observation: Observation) -> float:
    """The highest cosine between the captured gradient and a single record's."""
    model, captured = observation.model(), observation.update()
    batch, tensors, best = true_batch(folder, observation, model), trained_tensors(model), 0.0
    for row in range(len(batch)):
        grads = torch.autograd.grad(batch[row : row + 1].loss(model), list(tensors.values()))
        own = dict(zip(tensors, grads, strict=True))
        dot = sum(float((own[name] * captured[name]).sum(-1).double().sum()) for name in own)
        best = max(best, dot / (total_norm(own) * total_norm(captured) or 1))
    return best


@contextmanager
def captured(
    plan: AgreedModel,
    attack: Attack,
    batch: Sequence[Record],
    others: Sequence[Record],
    dropout: bool,
    trial: int,
) -> Iterator[RunFolder]:
    with tempfile.TemporaryDirectory() as scratch:
        local_run = LocalRun(Path(scratch), plan)
        if attack.tampers():
            local_run.tamper(attack, trial + 1)
        local_run.capture("a", batch, Training(batch_size=len(batch), dropout=None if dropout else 0), others)
        yield local_run.folder


def scores(folder: RunFolder, attack: Attack) -> dict[str, Any]:
    work = AttackRun(
        type(attack).__name__, attack, folder, CaptureFolder(folder.captures), 0, torch.device("cpu")
    )
    work.run(untracked)
    return update_results(folder).as_data()["attacks"][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["features", "fishing"])
    parser.add_argument("file")
    parser.add_argument("--model", default=DEFAULT_MODELS["en"])
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--dropout", action="store_true")
    parser.add_argument("--tuning", action="store_true")
    args = parser.parse_args()
    data = load_clients(
        {"a": DataSource(path=args.file)}, task="classification", language="en", split=(1, 0, 0), seed=0
    )
    records = data.clients[0].splits.train
    pool = records[: len(records) // 4] if args.tuning else records[len(records) // 4 :]
    plan = AgreedModel(name=args.model, task="classification", language="en", labels=tuple(data.labels))

    def trials(attack: Attack, size: int) -> Iterator[tuple[RunFolder, Observation]]:
        for trial in range(args.trials):
            drawn = random.Random(f"{size} {trial}").sample(pool, 6 * size)
            with captured(plan, attack, drawn[:size], drawn[size:], args.dropout, trial) as folder:
                yield folder, CaptureFolder(folder.captures).observations()[0]

    if args.part == "features":
        for size in (1, 2, 3, 4):
            cosines = [cosine for pair in trials(Pooler(), size) for cosine in feature_cosines(*pair)]
            print(
                f"Batch {size}: median |cosine| {statistics.median(cosines):.4f}, least {min(cosines):.4f}",
                flush=True,
            )
    else:
        found = [
            (0.0 if args.dropout else isolation(*pair), scores(pair[0], Fishing()))
            for pair in trials(Fishing(), 8)
        ]
        print("Cosines:", *(f"{cosine:.3f}" for cosine, _ in found))
        print("Best record's ROUGE-L:", *(f"{row['best_rougeL']:.0f}" for _, row in found))
        print(f"Chance {statistics.mean(row['chance']['best_rougeL'] for _, row in found):.1f}")


if __name__ == "__main__":
    main()
