"""A warm round of the default federation against its clients' bare compute plus Flower's bare transport.

python -m benchmarks.federation [--rounds 30]
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.peaks import PeakMemory
from fedsim.config.loading import load_config
from fedsim.data.encoding import encode
from fedsim.defense.agreed import AgreedModel
from fedsim.models.hub import load_tokenizer
from fedsim.planning.launch import Launch
from fedsim.planning.run import RunPlan, plan_run
from fedsim.runtime.launch import Runtime
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress
from fedsim.training.batches import Batch

_BARE_ROUNDS = 6


def plan_for(rounds: int) -> RunPlan:
    settings = {"rounds": rounds, "split": [1, 0, 0], "attacks": [], "capture": {"rounds": []}}
    return plan_run(load_config({**settings, "private_seed": 0}), Launch())


def run(plan: RunPlan, launch: Launch) -> tuple[list[float], list[float]]:
    """For each round, the seconds from the start to its end, and its peak of memory in GB."""
    ends: list[float] = []
    peaks, start = [PeakMemory(psutil.Process(), with_root=False)], time.monotonic()

    def watch(progress: Progress) -> None:
        peaks[-1].sample()
        while len(progress.rounds) > len(ends):
            ends.append(time.monotonic() - start)
            peaks.append(PeakMemory(psutil.Process(), with_root=False))

    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder.create(Path(scratch, "run"))
        plan.save(folder)
        Runtime(launch).train(folder, plan.config, watch)
    return ends, [each.peak / 1e9 for each in peaks[:-1]]


def warm_round(ends: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends[1:]))


def bare_compute(plan: RunPlan) -> float:
    """Forward and backward passes on one batch of each client."""
    agreed, size = plan.server.model, plan.config.batch_size
    model, tokenizer, seconds = AgreedModel.of(agreed).build().train(), load_tokenizer(agreed.name), []
    for step in range(_BARE_ROUNDS):
        start = time.perf_counter()
        for client in plan.clients:
            records = client.data.splits.train[step * size :][:size]
            encoded = encode(records, tokenizer, task=agreed.task, labels=agreed.labels, max_length=256)
            Batch.of(encoded, model).loss(model).backward()
            model.zero_grad()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    plan = plan_for(parser.parse_args().rounds)
    compute = bare_compute(plan)
    transport = warm_round(run(plan_for(_BARE_ROUNDS), Launch("benchmarks.bare_flower"))[0])
    print(f"Bare compute {compute:.1f} s, bare transport {transport:.1f} s", flush=True)
    ends, peaks = run(plan, Launch())
    seconds = warm_round(ends)
    print(f"A warm round {seconds:.1f} s: {seconds / (compute + transport):.2f} times their sum")
    print("Peak memory by round, GB:", *(f"{peak:.1f}" for peak in peaks))


if __name__ == "__main__":
    main()
