"""Time and memory for reading a client's file, in each family of formats.

    python -m benchmarks.loading [--records 100000] [--formats csv conll ...]

The targets: 100,000 records in under 15 s and 1 GB, and ten times the records at about ten times the cost.
"""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from fedsim.data.corpus import read_corpus
from fedsim.data.records import Entity, Record
from fedsim.data.source import DataSource

TARGET_RECORDS, TARGET_SECONDS, TARGET_MEGABYTES = 100_000, 15, 1000
# The best of several runs, since other jobs on the machine only ever add time.
REPEATS = 3
WORDS, ENTITY_WORDS = 25, (2, 9, 17)


def make_records(count: int) -> Iterator[Record]:
    """Each has 25 words, about 190 characters, a label, three entities and a comma that CSV must quote."""
    rng = random.Random(0)
    vocabulary = [
        "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(3, 10))) for _ in range(30_000)
    ]
    for _ in range(count):
        words = rng.choices(vocabulary, k=WORDS)
        words[5] += ","
        starts = [len(" ".join(words[:index])) + 1 for index in ENTITY_WORDS]
        entities = (
            Entity(start, start + len(words[index]), rng.choice(["PER", "ORG", "LOC"]))
            for start, index in zip(starts, ENTITY_WORDS, strict=True)
        )
        yield Record(" ".join(words), rng.choice(["medical", "legal", "resume"]), tuple(entities))


def write_csv(records: Iterable[Record], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        writer.writerows((record.text, record.label) for record in records)


def write_xlsx(records: Iterable[Record], path: Path) -> None:
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append(["text", "label"])
    for record in records:
        sheet.append([record.text, record.label])
    book.save(path)


def write_conll(records: Iterable[Record], path: Path) -> None:
    with path.open("w") as file:
        for record in records:
            tags = {
                index: f"B-{entity.type}" for index, entity in zip(ENTITY_WORDS, record.entities, strict=True)
            }
            file.writelines(
                f"{word} {tags.get(index, 'O')}\n" for index, word in enumerate(record.text.split())
            )
            file.write("\n")


def write_jsonl(records: Iterable[Record], path: Path) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(record.to_json()) + "\n" for record in records)


def write_label_studio(records: Iterable[Record], path: Path) -> None:
    with path.open("w") as file:
        for number, record in enumerate(records):
            results = [
                {
                    "type": "labels",
                    "value": {"start": start, "end": end, "text": record.text[start:end], "labels": [kind]},
                }
                for start, end, kind in record.entities
            ]
            task = {"id": number, "data": {"text": record.text}, "annotations": [{"result": results}]}
            file.write((",\n" if number else "[\n") + json.dumps(task))
        file.write("\n]")


WRITERS: dict[str, Callable[[Iterable[Record], Path], None]] = {
    "csv": write_csv,
    "xlsx": write_xlsx,
    "conll": write_conll,
    "jsonl": write_jsonl,
    "label-studio": write_label_studio,
}


def load(path: Path, expected: int) -> tuple[float, float]:
    """Seconds, and the whole process's peak memory in MB."""
    started = time.perf_counter()
    records = read_corpus(DataSource(path=str(path))).records
    seconds = time.perf_counter() - started
    if len(records) != expected:
        raise RuntimeError(f"{path.name}: read {len(records)} records of {expected}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(name: str, count: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        WRITERS[name](make_records(count), path)
        # A fresh process each time, since peak memory never goes down.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            return min(pool.submit(load, path, count).result() for _ in range(REPEATS))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--records", type=int, default=TARGET_RECORDS)
    parser.add_argument("--formats", nargs="+", choices=list(WRITERS), default=list(WRITERS))
    arguments = parser.parse_args()
    count, missed = arguments.records, False
    print(f"| Format | {count // 10:,} records | {count:,} records | Ratio | Peak memory |")
    print("|---|---|---|---|---|")
    for name in arguments.formats:
        (tenth, _), (seconds, megabytes) = measure(name, count // 10), measure(name, count)
        print(
            f"| {name} | {tenth:.2f} s | {seconds:.1f} s | {seconds / tenth:.1f} | {megabytes:.0f} MB |",
            flush=True,
        )
        scale = max(1, count / TARGET_RECORDS)
        missed |= seconds > scale * TARGET_SECONDS or megabytes > scale * TARGET_MEGABYTES
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
