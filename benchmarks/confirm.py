"""The table of docs/results/confirm.md: how many trained-on records confirm finds, one setting a row.

python -m benchmarks.confirm DATA [ROW]... [--seeds N] [--tuning] [--keep FOLDER]

DATA holds the files that `load_text` names. No record that is scored with --tuning is scored without it.
"""

import argparse
import multiprocessing
import random
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from attacks.confirm import Confirm
from fedsim import AttackContext, Candidate, Observation, Reconstruction, Training
from fedsim.attack.local_run import LocalRun
from fedsim.attack.observation import CaptureFolder
from fedsim.base.tensors import choose_device
from fedsim.config.schema import PluginEntry
from fedsim.data.clients import load_clients
from fedsim.data.encoding import IGNORED, encode
from fedsim.data.records import Entity, Record
from fedsim.data.source import DataSource
from fedsim.defense.agreed import AgreedModel
from fedsim.runtime.memory import own_peak_bytes
from fedsim.store.folder import RunFolder

MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
EPOCH = {"upload": "weights", "optimizer": "adamw", "lr": 5e-5, "batch_size": 16, "steps": 20}
SCORED, REFERENCE, LINEUP, LINEUPS = 100, 200, 10, 30
FEWEST_WORDS = 8
CLINICAL_TUNING = 105


@dataclass(frozen=True)
class Setting:
    model: str = MINILM
    text: str = "reviews"
    defenses: tuple[dict[str, object], ...] = ({"name": "freeze_embeddings"},)
    training: dict[str, object] = field(default_factory=dict)
    rounds: int = 1
    clients: int = 1
    reference: int = REFERENCE
    # Those of the candidates: the model's, the same under names that the model lacks, or none.
    labels: Literal["known", "renamed", "none"] = "known"
    task: str | None = None

    def with_defense(self, **defense: object) -> "Setting":
        return replace(self, defenses=(*self.defenses, defense))


FROZEN, LORA = Setting(), Setting(defenses=({"name": "lora"},), training={"lr": 3e-4})
TUNINGS = {
    name: Setting(defenses=({"name": name},), training={"lr": lr})
    for name, lr in (("biases_only", 1e-3), ("ia3", 3e-3), ("prefix_tuning", 1e-2), ("prompt_tuning", 1e-2))
}
TRAINER = {"weight_decay": 0.01, "max_grad_norm": 1, "lr_scheduler_type": "linear", "warmup_steps": 0.1}
CLINICAL = Setting(text="clinical", defenses=())
GRADIENT = Setting(training={"upload": "gradients", "optimizer": "sgd", "steps": 1, "batch_size": 64})
SETTINGS = {
    "frozen": FROZEN,
    "pruned": FROZEN.with_defense(name="prune", ratio=0.99, method="magnitude"),
    "lora": LORA,
    "lora-renamed": replace(LORA, labels="renamed"),
    "lora-no-labels": replace(LORA, labels="none"),
    **TUNINGS,
    "trainer": Setting(training={**TRAINER, "micro_batch_size": 8, "bf16": True}),
    "base-frozen": replace(FROZEN, model=BERT),
    "base-lora": replace(LORA, model=BERT, rounds=5),
    "base-50-steps": Setting(BERT, defenses=(), training={"steps": 50}),
    "base-7-steps": Setting(BERT, defenses=(), training={"steps": 7}),
    "clinical": CLINICAL,
    "clinical-frozen": replace(CLINICAL, defenses=FROZEN.defenses),
    "mean-of-10": Setting(training={"steps": 5}, clients=10),
    **{
        f"dp-{epsilon}": FROZEN.with_defense(name="dp_sgd", target_epsilon=epsilon) for epsilon in (1, 8, 100)
    },
    "mlm": Setting("distilbert/distilbert-base-uncased", defenses=(), task="mlm"),
    "signs": FROZEN.with_defense(name="quantize", bits=1),
    "sgd": Setting(training={"optimizer": "sgd", "lr": 1e-2}),
    "no-reference": replace(FROZEN, reference=0),
    "no-labels": replace(FROZEN, labels="none"),
    "clinical-no-labels": replace(CLINICAL, labels="none"),
    "gradient": GRADIENT,
    **{f"gradient-{name}": replace(GRADIENT, defenses=each.defenses) for name, each in TUNINGS.items()},
    **{f"gradient-noise-{sigma}": GRADIENT.with_defense(name="noise", sigma=sigma) for sigma in (1e-3, 1e-2)},
}


class Trial(NamedTuple):
    plan: AgreedModel
    training: Training
    trained: list[Record]
    members: list[Record]
    others: list[Record]
    reference: list[Record]


def load_text(text: str, data: Path, tuning: bool) -> tuple[list[Record], list[Record], list[str]]:
    """Records that may be scored, others that may only fill up, and the labels."""

    def load(file: str, task: str) -> tuple[list[Record], list[str]]:
        source = DataSource(path=str(data / file))
        loaded = load_clients({"all": source}, task=task, language="en", split=(1, 0, 0), seed=0)
        return list(loaded.clients[0].splits.train), list(loaded.labels)

    def letters(record: Record) -> str:
        return re.sub("[^a-z]", "", record.text)

    if text == "clinical":
        records, labels = load("asq_phi/synthetic_clinical_queries.txt", "ner")
        random.Random(0).shuffle(records)
        first, rest = records[:CLINICAL_TUNING], records[CLINICAL_TUNING:]
        return (first, rest, labels) if tuning else (rest, first, labels)
    records = [
        Record(line.strip(), label)
        for label, side in (("0", "neg"), ("1", "pos"))
        for line in (data / f"rotten_tomatoes/rt-polarity.{side}").read_text("cp1252").split("\n")
    ]
    if tuning:
        # SST-2 was drawn from the same reviews.
        measured = " ".join(map(letters, records))
        records = [
            each for each in load("sst2/dev.tsv", "classification")[0] if letters(each) not in measured
        ]
    distinct = {each.text: each for each in records if len(each.text.split()) >= FEWEST_WORDS}
    return list(distinct.values()), [], ["0", "1"]


def draw(setting: Setting, data: Path, seed: int, tuning: bool) -> Trial:
    scored, filling, labels = load_text(setting.text, data, tuning)
    rng, training = random.Random(seed), Training(**{**EPOCH, **setting.training})
    rng.shuffle(scored)
    count, each_side = training.batch_size * training.steps * setting.clients, min(SCORED, len(scored) // 2)
    others, rest = scored[:each_side], scored[each_side:] + filling
    if len(rest) < count:
        raise SystemExit(f"This setting trains on {count} records, and there are only {len(rest)}.")
    task = setting.task or ("ner" if setting.text == "clinical" else "classification")
    labels = [] if task == "mlm" else labels
    plan = AgreedModel(name=setting.model, task=task, language="en", labels=tuple(labels), seed=seed)
    trained = rest[:count]
    return Trial(plan, training, trained, trained[:each_side], others, rest[count:][: setting.reference])


def capture(setting: Setting, trial: Trial, path: Path, seed: int) -> float:
    """Returns the seconds of one client's round."""
    defenses = [PluginEntry(**each) for each in setting.defenses]
    local_run = LocalRun(path, trial.plan, defenses, setting.rounds)
    start = time.process_time()
    if setting.clients > 1:
        shares = {str(number): trial.trained[number :: setting.clients] for number in range(setting.clients)}
        local_run.capture_mean(shares, trial.training, seed)
    else:
        for number in range(1, setting.rounds + 1):
            weights = local_run.capture("client", trial.trained, trial.training, seed=seed)
            if number < setting.rounds:
                local_run.next_round(weights)
    return (time.process_time() - start) / setting.rounds / setting.clients


def with_value(record: Record, entity: Entity, value: str) -> Record:
    shift = len(value) - (entity.end - entity.start)
    moved = tuple(
        Entity(start + shift * (start >= entity.end), end + shift * (end >= entity.end), kind)
        for start, end, kind in record.entities
    )
    return Record(record.text[: entity.start] + value + record.text[entity.end :], record.label, moved)


def name_lineups(trial: Trial, seed: int) -> list[list[Record]]:
    """The true record first, and then copies whose first name is another trained-on record's."""
    rng, lineups = random.Random(seed), []
    names = {
        (text := record.text[start:end]).lower(): text
        for record in trial.trained
        for start, end, kind in record.entities
        if kind == "NAME"
    }
    for record in trial.members:
        if entity := next((each for each in record.entities if each.type == "NAME"), None):
            wrong = [
                text for key, text in names.items() if key != record.text[entity.start : entity.end].lower()
            ]
            lineups.append(
                [record, *(with_value(record, entity, text) for text in rng.sample(wrong, LINEUP - 1))]
            )
    return lineups[:LINEUPS]


def renamed(labels: list[int]) -> list[str | None]:
    return [None if label == IGNORED else f"class {99 - label}" for label in labels]


def observe(setting: Setting, trial: Trial, path: Path, seed: int) -> list[Observation]:
    observations = CaptureFolder(RunFolder(path).captures).observations()
    tokenizer, plan = observations[0].tokenizer, trial.plan

    def candidates(records: list[Record]) -> list[Candidate]:
        encoded = encode(records, tokenizer, task=plan.task, labels=plan.labels, max_length=256)
        return [
            Candidate(
                each.ids,
                each.labels if setting.labels == "known" and each.labels else None,
                next(((start, end) for start, end, kind in each.spans if kind == "NAME"), None),
                renamed(each.labels) if setting.labels == "renamed" else None,
            )
            for each in encoded
        ]

    scored, reference = candidates(trial.members + trial.others), candidates(trial.reference)
    lineups = [candidates(lineup) for lineup in name_lineups(trial, seed)]
    return [replace(each, candidates=scored, reference=reference, lineups=lineups) for each in observations]


def attack(setting: Setting, trial: Trial, path: Path, seed: int) -> tuple[list[Reconstruction], float, int]:
    """Also returns a round's seconds and the peak of memory, so it needs a process of its own."""
    observations = observe(setting, trial, path, seed)
    start = time.process_time()
    found = Confirm().reconstruct_many(observations, AttackContext(seed, choose_device("auto")))
    return found, (time.process_time() - start) / setting.rounds, own_peak_bytes()


def separation(scores: Sequence[float], members: int) -> tuple[float, float]:
    """AUC, and the share of members above all but 1% of the others."""
    inside, outside = torch.as_tensor(scores).tensor_split([members])
    bar = outside.sort(descending=True).values[len(outside) // 100]
    auc = (inside[:, None] - outside).sign().mean() / 2 + 0.5
    return float(auc), float((inside > bar).double().mean())


def describe(seeds: list[Reconstruction], members: int) -> str:
    def cell(scores: list[Sequence[float]]) -> str:
        aucs, shares = zip(*(separation(each, members) for each in scores), strict=True)
        each_seed = ", ".join(f"{share:.0%}" for share in shares)
        return f"AUC {statistics.mean(aucs):.3f}, found {statistics.mean(shares):.0%} ({each_seed})"

    parts = [cell([each.scores or () for each in seeds])]
    parts += [f"{name} {cell([each.baselines[name] for each in seeds])}" for name in seeds[0].baselines]
    if lineups := [scores for each in seeds for scores in each.lineup_scores]:
        parts.append(f"linked {sum(true > max(wrong) for true, *wrong in lineups)} of {len(lineups)}")
    return "; ".join(parts)


def measure(name: str, data: Path, folder: Path, seeds: int, tuning: bool) -> None:
    setting, found = SETTINGS[name], []
    for seed in range(seeds):
        trial, path = (
            draw(setting, data, seed, tuning),
            folder / f"{name}-{seed}{'-tuning' if tuning else ''}",
        )
        trained = "kept" if path.exists() else f"{capture(setting, trial, path, seed):.0f} s"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rounds, seconds, peak = pool.submit(attack, setting, trial, path, seed).result()
        print(
            f"{name}, seed {seed}: client {trained}, confirm {seconds:.0f} s, {peak / 1e9:.1f} GB", flush=True
        )
        found.append(rounds)
    for number, each_seed in enumerate(zip(*found, strict=True), 1):
        print(f"{name}, round {number}: {describe(list(each_seed), len(trial.members))}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(SETTINGS)}")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--keep", type=Path, help="store the captures here, and use those it holds")
    args = parser.parse_args()
    for name in args.rows or SETTINGS:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, args.data, args.keep or Path(scratch), args.seeds, args.tuning)


if __name__ == "__main__":
    main()
