"""Mean scores of attacks on the first records of a file, one capture a batch, without a federation.

python -m benchmarks.attack_scores FILE --model NAME --batches 10 --seeds 3 --attack '{name: dlg, steps: 500}'
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

from fedsim import Training
from fedsim.attack.loading import load_attack
from fedsim.attack.local_run import LocalRun
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.pipeline import AttackRun
from fedsim.base.progress import untracked
from fedsim.base.tensors import choose_device
from fedsim.config.schema import DEFAULT_MODELS, PluginEntry
from fedsim.config.yaml_text import parse_yaml
from fedsim.data.clients import load_clients
from fedsim.data.source import DataSource
from fedsim.data.tasks import tasks
from fedsim.defense.agreed import AgreedModel
from fedsim.workflow.results import update_results

SHOWN = ("rouge1", "rouge2", "rougeL", "token_recovery", "token_precision")


def entry(text: str) -> PluginEntry:
    return PluginEntry.model_validate(parse_yaml(text, "the command line"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default=DEFAULT_MODELS["en"])
    parser.add_argument("--task", default="classification", choices=list(tasks()))
    parser.add_argument("--language", default="en", choices=["en", "zh"])
    parser.add_argument("--skip", type=int, default=0, help="records to pass over")
    parser.add_argument("--batches", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--dropout", action="store_true")
    parser.add_argument("--defense", type=entry, action="append", default=[])
    parser.add_argument("--attack", type=entry, action="append", required=True)
    parser.add_argument("--show", action="store_true", help="print each reconstruction")
    return parser.parse_args()


def one_seed(args: argparse.Namespace, seed: int, path: Path) -> list[dict[str, Any]]:
    sources = {"all": DataSource(path=args.file)}
    data = load_clients(sources, task=args.task, language=args.language, split=(1, 0, 0), seed=0)
    records, size = data.clients[0].splits.train[args.skip :], args.batch_size
    plan = AgreedModel(
        name=args.model, task=args.task, language=args.language, labels=tuple(data.labels), seed=seed
    )
    local_run = LocalRun(path, plan, args.defense)
    training = Training(batch_size=size, dropout=None if args.dropout else 0)
    for batch in range(args.batches):
        local_run.capture(
            f"batch{batch}", records[batch * size :][:size], training, records[args.batches * size :], seed
        )
    folder = local_run.folder
    for each in args.attack:
        work = AttackRun(
            each.name,
            load_attack(each),
            folder,
            CaptureFolder(folder.captures, True),
            seed,
            choose_device("auto"),
        )
        work.run(untracked)
    return update_results(folder).as_data()["attacks"]


def mean(rows: list[dict[str, Any]], score: str) -> str:
    values = [row[score] for row in rows if row[score] is not None]
    return f"{statistics.mean(values):.1f}" if values else "-"


def main() -> None:
    args, rows = parse_arguments(), []
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            rows += one_seed(args, seed, Path(scratch))
    for name in dict.fromkeys(row["id"] for row in rows):
        own = [row for row in rows if row["id"] == name]
        chances = [row["chance"] for row in own]
        scores = ", ".join(f"{score} {mean(own, score)} (chance {mean(chances, score)})" for score in SHOWN)
        print(f"{name}: {scores}; {mean(own, 'steps_run')} steps, {mean(own, 'seconds')} s", flush=True)
        for row in own:
            if row["status"] != "ok":
                print(f"  {row['client']}: {row['status']}: {row['reason']}")
            elif args.show:
                print(*(f"  {pair['truth']}\n  > {pair['recovered']}" for pair in row["records"]), sep="\n")


if __name__ == "__main__":
    main()
