"""The time from a command's start to its verdict, with peak memory and disk, beside another checkout's.

python -m benchmarks.verdict_time DATA [JOB]... [--against CHECKOUT] [--repeats N] [--audit-only] [--set ...]
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml

from benchmarks.peaks import PeakMemory
from fedsim.data.synthetic import generate

_HERE = Path(__file__).parent.parent
_SAMPLE_SECONDS = 0.25
_ESTIMATE = re.compile(r"about (\d+):(\d+):(\d+) left in the job")
_JOBS = "main", "lora", "rounds"
_LOCAL_EPOCH = {
    "upload": "weights",
    "batch_size": 16,
    "training": {"optimizer": "adamw", "lr": 5e-4, "epochs": 1},
}


class Measured(NamedTuple):
    seconds: float
    memory: int
    disk: int
    verdicts: str
    # The first estimate after a fifth of the time, over the time that was then left.
    estimate: float | None


def config_of(job: str, data: Path, scratch: Path) -> dict[str, object]:
    """Four fifths of a client's records are trained on: 368 reviews, or 160 notes."""
    if job == "main":
        return {}
    if job == "lora":
        reviews = [
            {"text": line.strip(), "label": label}
            for label in ("pos", "neg")
            for line in (data / f"rotten_tomatoes/rt-polarity.{label}").read_text("cp1252").split("\n")[:230]
        ]
        return {
            **_LOCAL_EPOCH,
            "model": "sentence-transformers/all-MiniLM-L6-v2",
            "task": "classification",
            "clients": {"reviews": _written(scratch / "reviews.jsonl", reviews)},
            "defenses": ["lora"],
            "rounds": 1,
        }
    notes = {f"clinic-{seed}": generate("medical", "en", seed).train[:200] for seed in range(3)}
    return {
        **_LOCAL_EPOCH,
        "model": "google/bert_uncased_L-2_H-128_A-2",
        "clients": {
            name: _written(scratch / f"{name}.jsonl", [each.to_json() for each in notes[name]])
            for name in notes
        },
        "rounds": 30,
        "capture": {"rounds": list(range(1, 31))},
    }


def _written(path: Path, records: Sequence[object]) -> str:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def disk_used(folder: Path) -> int:
    """A file with several names counts once."""
    sizes = {}
    for place, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = Path(place, name).stat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def measure(checkout: Path, config: dict[str, object], assignments: Sequence[str]) -> Measured:
    with tempfile.TemporaryDirectory() as name:
        scratch, disk, estimates = Path(name), 0, list[tuple[float, int]]()
        (scratch / "job.yaml").write_text(yaml.safe_dump(config))
        flags = [part for each in assignments for part in ("--set", each)]
        command = [sys.executable, "-c", "from fedsim.cli.main import main; main()", "run", "job.yaml"]
        with (scratch / "log").open("w") as log:
            start = time.monotonic()
            job = subprocess.Popen(
                [*command, "--out", "run", *flags],
                cwd=scratch,
                env={**os.environ, "PYTHONPATH": str(checkout)},
                stdout=log,
                stderr=log,
            )
            memory = PeakMemory(psutil.Process(job.pid))
            while job.poll() is None:
                memory.sample()
                disk = max(disk, disk_used(scratch / "run"))
                said = _ESTIMATE.findall((scratch / "log").read_text(errors="replace"))[len(estimates) :]
                now = time.monotonic() - start
                estimates += [
                    (now, 3600 * int(hours) + 60 * int(minutes) + int(rest)) for hours, minutes, rest in said
                ]
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(_SAMPLE_SECONDS)
            seconds = time.monotonic() - start
        if job.returncode:
            sys.exit(f"The job failed in {checkout}:\n{(scratch / 'log').read_text()}")
        verdicts = json.loads((scratch / "run/results.json").read_text())["verdicts"]
        estimate = next((left / (seconds - at) for at, left in estimates if at >= seconds / 5), None)
        return Measured(seconds, memory.peak, disk, ", ".join(each["verdict"] for each in verdicts), estimate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="holds rotten_tomatoes/rt-polarity.pos and .neg (Pang and Lee, 2005)"
    )
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(_JOBS)}")
    parser.add_argument("--against", type=Path, help="a checkout that runs in this environment too")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--audit-only", action="store_true", help="do not time the training alone")
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_intermixed_args()
    if unknown := set(args.jobs) - set(_JOBS):
        parser.error(f"there is no job {min(unknown)}")
    if args.against and not (args.against / "fedsim").is_dir():
        parser.error(f"{args.against} is no checkout of fedsim")
    checkouts = {"this": _HERE, **({"other": args.against.resolve()} if args.against else {})}
    print(
        "| Job | Checkout | Work | Median time | Peak memory | Peak disk | Estimate | Verdicts |\n"
        + "|---" * 8
        + "|"
    )
    for job in args.jobs or _JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            config, runs = config_of(job, args.data, Path(scratch)), defaultdict(list)
            works = {"audit": args.set} | (
                {} if args.audit_only else {"training alone": [*args.set, "attacks=[]"]}
            )
            for _, work, checkout in itertools.product(range(args.repeats), works, checkouts):
                runs[checkout, work].append(run := measure(checkouts[checkout], config, works[work]))
                print(f"{job}, {checkout}, {work}: {run.seconds:.0f} s", file=sys.stderr, flush=True)
        for (checkout, work), repeats in runs.items():
            print(
                f"| {job} | {checkout} | {work}",
                f"| {statistics.median(each.seconds for each in repeats):.0f} s",
                f"| {max(each.memory for each in repeats) / 1e9:.1f} GB",
                f"| {max(each.disk for each in repeats) / 1e9:.2f} GB",
                f"| {', '.join(f'{each.estimate:.2f}' for each in repeats if each.estimate)}",
                f"| {' or '.join(dict.fromkeys(each.verdicts for each in repeats))} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
