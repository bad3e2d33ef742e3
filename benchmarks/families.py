"""The table of docs/models.md: each attack on one gradient of eight records, by family and task.

python -m benchmarks.families DATA [ROW]...

DATA is as for benchmarks.untangle. The German rows need Debian's package fortunes-de.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.untangle import Setting, capture
from fedsim import AttackContext, NotApplicable
from fedsim.attack.loading import load_attack
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.observer import Change, Server
from fedsim.attack.pipeline import AttackRun
from fedsim.base.progress import untracked
from fedsim.base.tensors import choose_device
from fedsim.config.schema import DEFAULT_MODELS, PluginEntry
from fedsim.models.hub import load_tokenizer
from fedsim.store.folder import RunFolder
from fedsim.workflow.results import update_results

GERMAN = Path("/usr/share/games/fortunes/de/zitate")
XLMR, MBERT = "FacebookAI/xlm-roberta-base", "google-bert/bert-base-multilingual-cased"
SIZES = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
# The architectures of electra-base and deberta-v3-base, with random weights and BERT's vocabulary.
RANDOM: dict[str, dict[str, Any]] = {
    "electra": {"embedding_size": 768},
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 256,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
        "pooler_hidden_size": 768,
    },
}
EIGHT = Setting(8, batches=3, others=40)
SETTINGS = {
    "mlm": replace(EIGHT, task="mlm"),
    "multilabel": replace(EIGHT, task="multilabel"),
    "distilbert": replace(EIGHT, model="distilbert/distilbert-base-uncased"),
    "xlm-r": replace(EIGHT, model=XLMR),
    "mpnet": replace(EIGHT, model="sentence-transformers/all-mpnet-base-v2"),
    "modernbert": replace(EIGHT, model="answerdotai/ModernBERT-base"),
    "albert": replace(EIGHT, model="albert/albert-base-v2"),
    "electra": replace(EIGHT, model="electra"),
    "deberta": replace(EIGHT, model="deberta-v2"),
    "xlm-r-de": replace(EIGHT, model=XLMR, sources=("german",)),
    "mbert-de": replace(EIGHT, model=MBERT, sources=("german",)),
}


def prepared(setting: Setting, scratch: Path) -> Setting:
    if setting.model in RANDOM:
        config = transformers.AutoConfig.for_model(
            setting.model, vocab_size=30522, **SIZES, **RANDOM[setting.model]
        )
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(scratch / "model")
        load_tokenizer(DEFAULT_MODELS["en"]).save_pretrained(scratch / "model")
        return replace(setting, model=str(scratch / "model"))
    if setting.sources == ("german",):
        quotes = (each.partition("\t\t--")[0].split() for each in GERMAN.read_text("utf-8").split("\n%\n"))
        lines = (json.dumps({"text": " ".join(words)}) for words in quotes)
        (scratch / "german.jsonl").write_text("\n".join(lines))
        return replace(setting, sources=(str(scratch / "german.jsonl"),))
    return setting


def measure(name: str, data: Path) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        folder, setting = RunFolder(Path(scratch, "run")), prepared(SETTINGS[name], Path(scratch))
        capture(setting, data, folder.path, tuning=False)
        captures, device = CaptureFolder(folder.captures), choose_device("auto")
        for attack in ("token_set", "untangle", "confirm"):
            if attack == "confirm":
                captures = CaptureFolder(folder.captures, observer=FirstUpdate())
            work = AttackRun(attack, load_attack(PluginEntry(name=attack)), folder, captures, 0, device)
            work.run(untracked)
        rows = update_results(folder).as_data()["attacks"]
        others = [f"{attack} {applies(attack, captures, device)}" for attack in ("tag", "pooler", "fishing")]
    return "; ".join([describe(rows), *others])


class FirstUpdate(Server):
    def changes(self, folder: Path, run_id: str | None) -> list[Change]:
        return super().changes(folder, run_id)[:1]


def applies(name: str, captures: CaptureFolder, device: torch.device) -> str:
    """One step of matching for one short record, or the change to the head. It measures no leak."""
    observation = replace(captures.observations()[0], lengths=[8])
    try:
        if name == "tag":
            load_attack(PluginEntry(name=name, steps=1)).reconstruct(observation, AttackContext(0, device))
        else:
            load_attack(PluginEntry(name=name)).tamper(observation.weights(), 1)
    except NotApplicable as error:
        return f"not applicable ({error})"
    return "applies"


def describe(rows: list[dict[str, Any]]) -> str:
    if unfinished := [row for row in rows if row["status"] != "ok"]:
        return f"{unfinished[0]['attack']} {unfinished[0]['status']}: {unfinished[0]['reason']}"
    words, texts, (members,) = (
        [row for row in rows if row["attack"] == name] for name in ("token_set", "untangle", "confirm")
    )

    def mean(tables: list[dict[str, Any]], score: str) -> str:
        return f"{statistics.mean(table[score] for table in tables):.1f}"

    wrong = sum(any(row["certified"]) and not row["proven"] for row in texts)
    return (
        f"tokens {mean(words, 'token_recovery')} (precision {mean(words, 'token_precision')}); "
        f"ROUGE-L {mean(texts, 'rougeL')} (chance {mean([row['chance'] for row in texts], 'rougeL')}, "
        f"batches {[round(row['rougeL']) for row in texts]}, "
        f"{sum(row['cut_short'] for row in texts)} unsettled, "
        f"{sum(sum(row['certified']) for row in texts)} certified, {wrong} batches wrongly, "
        f"{mean(texts, 'seconds')} s); AUC {members['membership']['auc']:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(SETTINGS)}")
    args = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in args.rows or SETTINGS:
            print(f"{name}: {pool.submit(measure, name, args.data).result()}", flush=True)


if __name__ == "__main__":
    main()
