"""The Fisher trace that the optimal defenses leave at equal cost to training, and what calibration costs.

python -m benchmarks.optimal traces FILE [--model NAME] [--batches N]
python -m benchmarks.optimal calibration [--model NAME]
"""

import argparse
import os
import random
import statistics
import tempfile
import time

import torch

from defenses._optimal.calibration import calibrate
from defenses._optimal.moments import Moments
from defenses.optimal_noise import OptimalNoise
from fedsim import Tensors
from fedsim.config.schema import DEFAULT_MODELS
from fedsim.data.clients import load_clients
from fedsim.data.encoding import encode
from fedsim.data.source import DataSource
from fedsim.fisher.probes import Linearised, draw_probe
from fedsim.models import Model
from fedsim.runtime.memory import own_peak_bytes
from fedsim.store.plans import ModelPlan
from fedsim.training.batches import Batch

_PRUNING_COST = 0.1


def traces_at_equal_cost(plan: ModelPlan, model: Model, batch: Batch, probes: int) -> dict[str, float]:
    """As shares of the trace under isotropic noise. Other probes judge a defense than those that set it."""
    linear, generator, noise = Linearised(model, batch), torch.Generator().manual_seed(0), OptimalNoise()
    setting, judging = (
        linear.sensitivities(draw_probe(model, batch, generator) for _ in range(probes)) for _ in range(2)
    )

    def flat(tensors: Tensors) -> torch.Tensor:
        return torch.cat(
            [tensors[name].expand_as(own).flatten() for name, own in linear.gradient.items()]
        ).double()

    energy, slopes = flat(linear.gradient).square(), flat(judging)

    def left_after_pruning(first_to_go: torch.Tensor) -> float:
        order = first_to_go.argsort(descending=True)
        return float(
            slopes[order][energy[order].cumsum(0) > _PRUNING_COST * energy.sum()].sum() / slopes.sum()
        )

    left = {"magnitude pruning": left_after_pruning(-energy)}
    forms = {
        "private batch": Moments.of(setting, linear.gradient),
        "public": calibrate(plan, None, noise.probes),
    }
    for form, moments in forms.items():
        deviation = noise.deviations(moments)
        variance = flat({name: deviation(name) for name in linear.gradient}).square()
        # Scaled so that it costs this batch what isotropic noise of variance 1 does.
        variance *= energy.sum() / (energy * variance).sum()
        left[f"optimal noise, {form}"] = float((slopes / variance).sum() / slopes.sum())
        left[f"optimal pruning, {form}"] = left_after_pruning(
            flat({name: moments.ratio(name).nan_to_num(0) for name in linear.gradient})
        )
    return left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["traces", "calibration"])
    parser.add_argument("file", nargs="?", default="builtin:medical")
    parser.add_argument("--model", default=DEFAULT_MODELS["en"])
    parser.add_argument("--batches", type=int, default=10)
    args = parser.parse_args()
    data = load_clients(
        {"a": DataSource(path=args.file)}, task="classification", language="en", split=(1, 0, 0), seed=0
    )
    plan = ModelPlan(name=args.model, task="classification", language="en", labels=tuple(data.labels))
    if args.part == "calibration":
        with tempfile.TemporaryDirectory() as os.environ["FEDSIM_CACHE"]:
            start = time.perf_counter()
            calibrate(plan, None, OptimalNoise().probes)
            print(f"{time.perf_counter() - start:.0f} s, {own_peak_bytes() / 1e9:.1f} GB")
        return
    model, tokenizer, rng, rows = plan.build().eval(), plan.tokenizer(), random.Random(0), []
    for _ in range(args.batches):
        records = encode(
            rng.sample(data.clients[0].splits.train, 4),
            tokenizer,
            task=plan.task,
            labels=plan.labels,
            max_length=64,
        )
        rows.append(traces_at_equal_cost(plan, model, Batch.of(records, model), probes=16))
    for name in rows[0]:
        values = [row[name] for row in rows]
        print(f"{name}: {statistics.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    main()
