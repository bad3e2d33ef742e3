"""The Fisher trace that the optimal defenses leave at equal cost to training, and what calibration costs.

python -m benchmarks.optimal traces FILE [--model NAME] [--batches N]
python -m benchmarks.optimal calibration [--model NAME]
"""

import argparse
import os
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from defenses._optimal.calibration import calibrate
from defenses._optimal.moments import Moments
from defenses.optimal_noise import OptimalNoise
from fedsim.config.schema import DEFAULT_MODELS
from fedsim.data.clients import load_clients
from fedsim.data.encoding import encode
from fedsim.data.source import DataSource
from fedsim.defense.agreed import AgreedModel
from fedsim.fisher.probes import Linearised, draw_probe
from fedsim.models import Model, trained_tensors
from fedsim.runtime.memory import own_peak_bytes
from fedsim.training.batches import Batch

_PRUNING_COST = 0.1


def traces_at_equal_cost(
    plan: AgreedModel, model: Model, batches: Sequence[Batch], probes: int
) -> dict[str, float]:
    """Summed over the batches, as shares of the trace under isotropic noise.

    Other probes judge a defense than those that set it. The public form is one setting for all batches, so
    it is held to the same cost in the mean, and the others in each batch.
    """
    generator, noise, left = torch.Generator().manual_seed(0), OptimalNoise(), defaultdict[str, float](float)
    energies = sensitivities = torch.zeros(())
    shapes = {name: tensor.shape for name, tensor in trained_tensors(model).items()}

    def flat(tensor_of: Callable[[str], torch.Tensor]) -> torch.Tensor:
        return torch.cat([tensor_of(name).expand(shape).flatten() for name, shape in shapes.items()]).double()

    def after_pruning(first_to_go: torch.Tensor, energy: torch.Tensor, sensitivity: torch.Tensor) -> float:
        order = first_to_go.argsort(descending=True)
        return float(sensitivity[order][energy[order].cumsum(0) > _PRUNING_COST * energy.sum()].sum())

    def add(form: str, moments: Moments, energy: torch.Tensor, sensitivity: torch.Tensor) -> None:
        variance = flat(noise.deviations(moments)).square()
        cost = (energy * variance).sum() / energy.sum()
        left[f"optimal noise, {form}"] += float((sensitivity / variance).sum() * cost)
        left[f"optimal pruning, {form}"] += after_pruning(
            flat(moments.ratio).nan_to_num(0), energy, sensitivity
        )

    for batch in batches:
        linear = Linearised(model, batch)
        setting, judging = (
            linear.sensitivities(draw_probe(model, batch, generator) for _ in range(probes)) for _ in range(2)
        )
        energy, sensitivity = flat(linear.gradient.__getitem__).square(), flat(judging.__getitem__)
        left["magnitude pruning"] += after_pruning(-energy, energy, sensitivity)
        add("private batch", Moments.of(setting, linear.gradient), energy, sensitivity)
        energies, sensitivities = energies + energy, sensitivities + sensitivity
    add("public", calibrate(plan, None, noise.probes), energies, sensitivities)
    return {name: trace / float(sensitivities.sum()) for name, trace in left.items()}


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
    plan = AgreedModel(name=args.model, task="classification", language="en", labels=tuple(data.labels))
    if args.part == "calibration":
        with tempfile.TemporaryDirectory() as os.environ["FEDSIM_CACHE"]:
            start = time.perf_counter()
            calibrate(plan, None, OptimalNoise().probes)
            print(f"{time.perf_counter() - start:.0f} s, {own_peak_bytes() / 1e9:.1f} GB")
        return
    model, tokenizer, rng = plan.build().eval(), plan.tokenizer(), random.Random(0)
    drawn = (rng.sample(data.clients[0].splits.train, 4) for _ in range(args.batches))
    batches = [
        Batch.of(encode(each, tokenizer, task=plan.task, labels=plan.labels, max_length=64), model)
        for each in drawn
    ]
    for name, share in traces_at_equal_cost(plan, model, batches, probes=16).items():
        print(f"{name}: {share:.2f}")


if __name__ == "__main__":
    main()
