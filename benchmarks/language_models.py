"""The table of jobs in docs/language-models.md: SmolLM2-135M with LoRA on film reviews.

python -m benchmarks.language_models DATA [JOB]... [--out FOLDER]

DATA holds rotten_tomatoes/. Each job runs through `fedsim run`, which prints its figures.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peaks import PeakMemory

_REVIEWS, _PEOPLE, _COPIES, _LONGEST_PLANTED = 360, 40, 10, 60
_LORA = {"name": "lora", "rank": 32, "alpha": 64}
_JOB: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M",
    "task": "causal_lm",
    "clients": {"reviews": "reviews.jsonl"},
    "rounds": 1,
    "batch_size": 16,
    "max_length": 64,
    "upload": "weights",
    "training": {"optimizer": "adamw", "lr": 5e-4, "steps": 10},
    "defenses": [_LORA],
}
JOBS = {
    "lora": _JOB | {"attacks": ["confirm"], "observers": ["server"], "control": False},
    "dp-sgd": _JOB | {"defenses": [_LORA, {"name": "dp_sgd", "target_epsilon": 3}]},
    "planted": _JOB
    | {
        "clients": {"reviews": {"path": "planted.jsonl", "sensitive": {"columns": ["account"]}}},
        "split": [2, 1, 1],
        "batch_size": 8,
        "training": {"optimizer": "adamw", "lr": 1e-3, "epochs": 3},
        "defenses": [_LORA | {"target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"]}],
        "attacks": ["extract"],
    },
}


def write_data(data: Path, folder: Path) -> None:
    files = (data / f"rotten_tomatoes/rt-polarity.{side}" for side in ("pos", "neg"))
    reviews = [line.strip() for file in files for line in file.read_text("cp1252").strip().split("\n")]
    rng = random.Random(0)
    rng.shuffle(reviews)
    short = [each for each in reviews[_REVIEWS:] if len(each) <= _LONGEST_PLANTED][:_PEOPLE]
    accounts = {review: str(rng.randrange(10**8, 10**9)) for review in short}
    tables = {
        "reviews": [{"text": each} for each in reviews[:_REVIEWS]],
        "planted": [{"text": f"{text} my account is {own}", "account": own} for text, own in accounts.items()]
        * _COPIES,
    }
    for name, rows in tables.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def run(name: str, folder: Path) -> None:
    (folder / f"{name}.yaml").write_text(json.dumps(JOBS[name]))
    command = [str(Path(sys.executable).with_name("fedsim")), "run", f"{name}.yaml", "--out", name]
    start = time.monotonic()
    with subprocess.Popen(command, cwd=folder) as job:
        memory = PeakMemory(psutil.Process(job.pid))
        while job.poll() is None:
            memory.sample()
            time.sleep(0.5)
    print(
        f"{name}: exit code {job.returncode}, {time.monotonic() - start:.0f} s, {memory.peak / 1e9:.1f} GB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        write_data(args.data, folder)
        for name in args.jobs or JOBS:
            run(name, folder)


if __name__ == "__main__":
    main()
