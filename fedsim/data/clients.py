"""From the config's entries to the clients of a federation."""

import json
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fedsim.data.records import Entity, Language, Record, Splits, Task
from fedsim.data.source import BUILTIN_PREFIX, DataSource
from fedsim.data.tags import tag_set
from fedsim.data.text import read_text
from fedsim.errors import InputError, suggest


@dataclass
class ClientData:
    name: str
    # The key of the config entry that it came from; one entry may give several clients.
    entry: str
    splits: Splits
    synthetic: bool


@dataclass
class Federation:
    clients: list[ClientData]
    # Class names, or IOB2 tags for NER, united over the clients.
    labels: list[str]
    warnings: list[str]


def load_clients(
    sources: Mapping[str, DataSource],
    *,
    task: Task,
    language: Language,
    split: tuple[float, float, float],
    seed: int,
) -> Federation:
    clients = []
    for name, source in sources.items():
        if source.is_builtin:
            from fedsim.data.synthetic import DOMAINS, generate

            domain = source.path.removeprefix(BUILTIN_PREFIX)
            if domain not in DOMAINS:
                raise InputError(f"There is no built-in domain '{domain}'. {suggest(domain, DOMAINS)}")
            splits = generate(domain, language)
            if not split[0] == 8 * split[1] == 8 * split[2]:
                splits = _split([record for part in splits for record in part], split, seed)
        else:
            rows = [json.loads(line) for line in read_text(Path(source.path)).split("\n") if line.strip()]
            records = [
                Record(
                    row["text"],
                    None if row.get("label") is None else str(row["label"]),
                    tuple(Entity(**entity) for entity in row.get("entities", ())),
                )
                for row in rows
            ]
            splits = _split(records, split, seed)
        clients.append(ClientData(name, name, splits, source.is_builtin))
    records = [record for client in clients for part in client.splits for record in part]
    if task == "ner":
        labels = tag_set(entity.type for record in records for entity in record.entities)
    else:
        labels = sorted({record.label for record in records if record.label is not None})
        if len(labels) == 1:
            labels.append("(other)")
    if len(labels) < 2:
        raise InputError(f"The clients have no labels for the task {task}.")
    return Federation(clients, labels, [])


def _split(records: list[Record], split: tuple[float, float, float], seed: int) -> Splits:
    shuffled = random.Random(seed).sample(records, len(records))
    dev, test = (int(len(records) * share / sum(split)) for share in split[1:])
    return Splits(shuffled[dev + test :], shuffled[:dev], shuffled[dev : dev + test])
