"""The training and test records on which `private_head` and its rivals are measured."""

import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fedsim import Language, Record
from fedsim.data.clients import load_clients
from fedsim.data.source import DataSource
from fedsim.data.synthetic import DOMAINS, generate
from fedsim.data.tags import tag_set


class Split(NamedTuple):
    task: str
    language: Language
    # Each client's training records.
    train: list[list[Record]]
    test: list[Record]

    @property
    def labels(self) -> list[str]:
        records = [record for part in (*self.train, self.test) for record in part]
        if self.task == "ner":
            return tag_set(entity.type for record in records for entity in record.entities)
        return sorted({label for record in records for label in record.all_labels})


def _read(file: Path, task: str, language: Language = "en") -> list[Record]:
    source = {"all": DataSource(path=str(file))}
    return load_clients(source, task=task, language=language, split=(1, 0, 0), seed=0).clients[0].splits.train


def _cut(records: list[Record], count: int, task: str, language: Language = "en") -> Split:
    """A seeded draw of `count` records trains, and the rest tests."""
    shuffled = sorted(records, key=lambda record: record.text)
    random.Random(0).shuffle(shuffled)
    return Split(task, language, [shuffled[:count]], shuffled[count:])


def _file(name: str, count: int, task: str, language: Language = "en") -> Callable[[Path], Split]:
    return lambda data: _cut(_read(data / name, task, language), count, task, language)


def _reviews(data: Path) -> list[Record]:
    return [
        Record(line.strip(), label)
        for label, side in (("negative", "neg"), ("positive", "pos"))
        for line in (data / f"rotten_tomatoes/rt-polarity.{side}").read_text("cp1252").split("\n")
        if line.strip()
    ]


def _sst2(data: Path) -> Split:
    """SST-2 was drawn from the same reviews, so sentences that it shares with them are left out."""

    def letters(record: Record) -> str:
        return re.sub("[^a-z]", "", record.text)

    measured = " ".join(map(letters, _reviews(data)))
    records = [
        Record(record.text, "positive" if record.label == "1" else "negative")
        for record in _read(data / "sst2/dev.tsv", "classification")
        if letters(record) not in measured
    ]
    return _cut(records, 250, "classification")


def _builtin(language: Language, seed: int) -> Split:
    clients = [generate(domain, language, seed) for domain in DOMAINS]
    test = [record for client in clients for record in client.test]
    return Split("ner", language, [client.train for client in clients], test)


def _types_as_labels(split: Split) -> Split:
    """A multi-label task: which types of entity a record holds."""
    train, test = (
        [Record(each.text).with_labels(entity.type for entity in each.entities) for each in part]
        for part in (split.train[0], split.test)
    )
    return Split("multilabel", split.language, [train], test)


_asq_phi = _file("asq_phi/synthetic_clinical_queries.txt", 375, "ner")
_presidio = _file("presidio_synth/synth_dataset_v2.json", 375, "ner")

# The recipe was chosen on these.
TUNING: dict[str, Callable[[Path], Split]] = {
    "sst2": _sst2,
    "presidio": _presidio,
    "presidio-types": lambda data: _types_as_labels(_presidio(data)),
    "ncbi-devel": _file("ncbi_disease/devel.tsv", 640, "ner"),
    "builtin-seed-1": lambda data: _builtin("en", 1),
}
HELD_OUT: dict[str, Callable[[Path], Split]] = {
    "reviews-250": lambda data: _cut(_reviews(data), 250, "classification"),
    "reviews-600": lambda data: _cut(_reviews(data), 600, "classification"),
    "asq-phi": _asq_phi,
    "ncbi": _file("ncbi_disease/train.tsv", 640, "ner"),
    "builtin": lambda data: _builtin("en", 0),
    "asq-phi-types": lambda data: _types_as_labels(_asq_phi(data)),
    "resume-zh": _file("resume_ner_zh/train.char.bmes", 640, "ner", "zh"),
    "cmedtc": _file("cmedtc/train.txt", 750, "classification", "zh"),
}
