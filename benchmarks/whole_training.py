"""The first table of docs/results/confirm.md: confirm on a whole training, through fedsim's commands.

python -m benchmarks.whole_training DATA FOLDER [ROW]... [--tuning] [--set KEY=VALUE]...

DATA is as for benchmarks.confirm. FOLDER keeps the model and the runs, and those that it holds are reused.
"""

import argparse
import json
import random
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from benchmarks.confirm import MINILM, load_text
from fedsim.data.records import Record
from fedsim.decision.leaks import mark_leaks
from fedsim.models.hub import load_tokenizer
from fedsim.scoring.results import result_of, with_evidence
from fedsim.store.attempts import stored_attempts
from fedsim.store.folder import RunFolder
from fedsim.store.results import Results
from fedsim.store.truth import Truth

FINE_TUNED, LORA_TRAINED, DRAWS = 600, 320, 300
NOISY = {
    "model": "google/bert_uncased_L-2_H-128_A-2",
    "split": [2, 1, 1],
    "batch_size": 100,
    "max_length": 32,
    "defenses": [{"name": "noise", "sigma": 0.08}],
}
LORA = {
    "model": MINILM,
    "upload": "weights",
    "training": {"optimizer": "adamw", "lr": 3e-4, "epochs": 1},
    "batch_size": 16,
    "rounds": 5,
    "defenses": [{"name": "lora", "rank": 8}],
    "control": False,
}
# How many of the reviews the client holds, and the config.
JOBS: dict[str, tuple[int | None, dict[str, object]]] = {
    **{f"noisy-{rounds}": (200, {**NOISY, "rounds": rounds}) for rounds in (10, 30, 60, 100)},
    "lora": (None, LORA),
}


def reviews(data: Path, tuning: bool = False) -> list[Record]:
    records = load_text("reviews", data, tuning)[0]
    random.Random(0).shuffle(records)
    return records


def write(path: Path, records: Sequence[Record]) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": each.text, "label": each.label}) + "\n" for each in records))
    return str(path)


def fine_tune(records: Sequence[Record], out: Path, epochs: int = 3, base: str = MINILM) -> None:
    """With none of fedsim's code: AdamW at 5e-5 and batch 16, a new head, and frozen embeddings."""
    torch.manual_seed(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base).train()
    model.base_model.embeddings.requires_grad_(False)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=5e-5)
    for _ in range(epochs):
        for places in torch.randperm(len(records)).split(16):
            batch = [records[place] for place in places]
            inputs = tokenizer([each.text for each in batch], padding=True, return_tensors="pt")
            model(**inputs, labels=torch.tensor([int(each.label or 0) for each in batch])).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


def command(out: Path, *arguments: str) -> Results:
    if not RunFolder(out).report.exists():
        start = time.monotonic()
        with out.with_suffix(".log").open("w") as log:
            subprocess.run(["fedsim", *arguments, "--out", str(out)], check=True, stdout=log, stderr=log)
        print(f"{out.name}: the command took {time.monotonic() - start:.0f} s")
    return Results.load(RunFolder(out).results)


def released(records: list[Record], folder: Path, name: str) -> Results:
    if not (tuned := folder / "tuned").exists():
        fine_tune(records[:FINE_TUNED], tuned)
    if name == "released-no-labels":
        records = [Record(each.text) for each in records]
    trained = write(folder / f"{name}-trained.jsonl", records[:FINE_TUNED])
    unused = write(folder / f"{name}-unused.jsonl", records[FINE_TUNED:])
    return command(
        folder / name, "audit-model", str(tuned), "--base", MINILM, "--trained", trained, "--unused", unused
    )


def federated(records: list[Record], folder: Path, name: str, assignments: Sequence[str]) -> Results:
    count, job = JOBS[name]
    clients = {"reviews": write(folder / f"{name}.jsonl", records[:count])}
    if name == "lora":
        job = {**job, "split": [LORA_TRAINED, len(records) - LORA_TRAINED, 0]}
    config = folder / f"{name}.yaml"
    config.write_text(json.dumps({"task": "classification", "clients": clients, **job}))
    return command(folder / name, "run", str(config), *(f"--set={each}" for each in assignments))


def false_alarms(folder: RunFolder, draws: int) -> int:
    """How often calling 100 of the unused records trained gives `leaks`. They are scored only once."""
    ((name, attempt),) = stored_attempts(folder)
    scored = set(map(tuple, attempt.candidates))
    unused = [
        each for each in Truth.load(folder.truth(attempt.client, 1)).others if tuple(each.ids) in scored
    ]
    texts = {tuple(each.ids) for each in unused}
    kept = [place for place, ids in enumerate(attempt.candidates) if tuple(ids) in texts]
    columns: dict[str, Sequence[object]] = {"candidates": attempt.candidates, "scores": attempt.scores or []}
    fields: dict[str, object] = {key: [column[place] for place in kept] for key, column in columns.items()}
    fields["baselines"] = {key: [each[place] for place in kept] for key, each in attempt.baselines.items()}
    attempt, tokenizer, alarms = attempt.model_copy(update=fields), load_tokenizer(MINILM), 0
    for draw in range(draws):
        random.Random(draw).shuffle(unused)
        truth = Truth(batches=[unused[:100]], chance_batches=[], others=unused[100:])
        (result,) = mark_leaks([with_evidence(result_of(attempt, name), attempt, [[truth]], tokenizer)])
        alarms += bool(result.leak)
    return alarms


def describe(name: str, results: Results) -> None:
    for result in results.attacks:
        if (test := result.membership) and result.update.summed:
            verdict = results.verdicts[0].observers[result.update.observer].verdict
            print(
                f"{name}, {result.update.observer}: {verdict}, AUC {test.auc:.3f}, found"
                f" {test.tpr_at_1pct_fpr:.0%} of {test.members} against {test.non_members},"
                f" confirm {result.outcome.seconds:.0f} s",
                flush=True,
            )


def main() -> None:
    rows = ["released", "released-no-labels", *JOBS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)}")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--set", action="append", default=[], help="for `fedsim run`")
    args = parser.parse_args()
    records, folder = reviews(args.data, args.tuning), args.folder.absolute()
    for name in args.rows or rows:
        results = (
            federated(records, folder, name, args.set) if name in JOBS else released(records, folder, name)
        )
        describe(name, results)
        if name == "released":
            print(f"two unused files: {false_alarms(RunFolder(folder / name), DRAWS)} of {DRAWS} draws leak")


if __name__ == "__main__":
    main()
