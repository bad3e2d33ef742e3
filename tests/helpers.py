"""Real captures from the tiny BERT, made without Ray."""

import json
from pathlib import Path

import torch

from fedsim import Training, read_tensors
from fedsim.attack.contract import TINY_MODEL as TINY
from fedsim.attack.loading import load_attack
from fedsim.attack.local_run import LocalRun
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.pipeline import AttackRun
from fedsim.base.progress import untracked
from fedsim.config.schema import PluginEntry
from fedsim.data.records import Entity, Record
from fedsim.defense.agreed import AgreedModel
from fedsim.store.results import Results
from fedsim.workflow.results import update_results

ROOT = Path(__file__).parent.parent
RECORDS = [
    Record("anna berg has severe asthma", "medical", (Entity(0, 9, "name"), Entity(21, 27, "disease"))),
    Record("the court found tom guilty of fraud last year", "legal", (Entity(16, 19, "name"),)),
    Record("maria studied chemistry in lisbon", "legal", (Entity(0, 5, "name"),)),
    Record("her diabetes was treated with insulin at home", "medical", (Entity(4, 12, "disease"),)),
]
LABELS = {
    "mlm": (),
    "multilabel": ("legal", "medical", "other"),
    "classification": ("legal", "medical"),
    "ner": ("O", "B-disease", "I-disease", "B-name", "I-name"),
}


def entries(items):
    return [PluginEntry.model_validate(item) for item in items]


def model_plan(task="classification", name=TINY, language="en"):
    return AgreedModel(name=name, task=task, language=language, labels=LABELS[task])


def capture(
    path, records=RECORDS[:1], task="classification", defenses=(), model=TINY, client="a", seed=0, **training
):
    local_run = LocalRun(path, model_plan(task, model), entries(defenses))
    settings = Training(**{"batch_size": len(records), "dropout": 0, **training})
    local_run.capture(
        client, records, settings, others=[each for each in RECORDS if each not in records], seed=seed
    )
    return local_run.folder


def observe(folder, adaptive=True):
    return CaptureFolder(folder.captures, load_code=True).observations(adaptive)[0]


def attack_all(folder, name, seed=0, device="cpu", **options):
    """The rows of results.json that the attack adds."""
    attack = load_attack(PluginEntry(name=name, **options))
    work = AttackRun(name, attack, folder, CaptureFolder(folder.captures, True), seed, torch.device(device))
    attempts = work.run(untracked)
    rows = update_results(folder).as_data()["attacks"]
    return [row for row in rows if row["options"] == attempts[0].options and row["seed"] == seed]


def attack(folder, name, **options):
    (row,) = attack_all(folder, name, **options)
    return row


def final_weights(run):
    """The saved model's tensors, and those that were merged into it."""
    files = sorted((run / "model").glob("*.safetensors"))
    assert files
    return {name: tensor for file in files for name, tensor in read_tensors(file).items()}


def write_records(path, records):
    path.write_text("".join(json.dumps(record.to_json()) + "\n" for record in records))
    return str(path)


def changed(result, membership=None, **keys):
    """The result with other values under these keys of its row in results.json."""
    (row,) = Results(attacks=[result]).as_data()["attacks"]
    if membership:
        row["membership"] = {**(row["membership"] or {}), **membership}
    return Results(attacks=[{**row, **keys}]).attacks[0]


def train_message(content):
    """As a node receives it."""
    from flwr.app import DEFAULT_TTL, Message, MessageType, Metadata

    return Message(content, metadata=Metadata(1, "local", 0, 1, "", "", 0.0, DEFAULT_TTL, MessageType.TRAIN))
