"""Time and memory of the defenses on BERT-base, each in a process of its own.

python -m benchmarks.defenses
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

from defenses.dp_sgd.clipping import private_gradient
from fedsim import Defense
from fedsim.config.schema import DEFAULT_MODELS, PluginEntry
from fedsim.data.encoding import Encoded
from fedsim.defense.hooks import protect_reply
from fedsim.defense.loading import load_defense
from fedsim.models import trained_tensors
from fedsim.models.building import build_model
from fedsim.runtime.memory import own_peak_bytes
from fedsim.training.batches import Batch

DEFENSES: list[dict[str, object]] = [
    {"name": "prune"},
    {"name": "prune", "method": "magnitude"},
    {"name": "noise"},
    {"name": "noise", "distribution": "laplace"},
    {"name": "clip"},
    {"name": "quantize"},
    {"name": "quantize", "bits": 1},
]


def measure_mod(entry: dict[str, object], shapes: dict[str, torch.Size]) -> str:
    """From the gradient as training left it to the protected one."""
    defense, reply = (
        load_defense(PluginEntry(**entry)),
        {name: torch.randn(shape).mul_(1e-3) for name, shape in shapes.items()},
    )
    assert isinstance(defense, Defense)
    size = sum(tensor.nbytes for tensor in reply.values())
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    protect_reply(defense, reply, {}, seed=0)
    return (
        f"{entry}: {time.perf_counter() - start:.2f} s, {(own_peak_bytes() - before) / size:.2f} extra copies"
    )


def measure_step(private: bool) -> str:
    model = build_model(DEFAULT_MODELS["en"], "classification", ["no", "yes"], 0).train()
    batch = Batch.of([Encoded(ids, [0], []) for ids in torch.randint(1000, 30000, (32, 128)).tolist()], model)
    start = time.process_time()
    if private:
        private_gradient(model, batch, 1.0, 1.0, 32, torch.Generator())
    else:
        batch.loss(model).backward()
    seconds, peak = time.process_time() - start, own_peak_bytes() / 1e9
    return f"{'dp_sgd' if private else 'plain'} step, 32 x 128 tokens: {seconds:.0f} s of CPU, {peak:.1f} GB"


def main() -> None:
    model = build_model(DEFAULT_MODELS["en"], "classification", ["no", "yes"], 0)
    shapes = {name: tensor.shape for name, tensor in trained_tensors(model).items()}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for entry in DEFENSES:
            print(pool.submit(measure_mod, entry, shapes).result(), flush=True)
        for private in (False, True):
            print(pool.submit(measure_step, private).result(), flush=True)


if __name__ == "__main__":
    main()
