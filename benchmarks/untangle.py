"""The table of docs/untangle.md: untangle's scores on public text, one setting a row.

python -m benchmarks.untangle DATA [ROW]... [--tuning] [--batches N] [--without STAGE...] [--after SECONDS...]

DATA holds the files that SOURCES names. Each file's first quarter is for tuning, and the rest for measuring.
"""

import argparse
import itertools
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import torch

from attacks.untangle import Untangle
from attacks.untangle.chains.search import ChainSearch
from attacks.untangle.draft import Draft
from attacks.untangle.encoder import Encoder
from attacks.untangle.evaluation import Evaluation
from attacks.untangle.gains import Gains
from attacks.untangle.linking import Linker
from attacks.untangle.partition import partition
from attacks.untangle.repair import Repair, repair
from attacks.untangle.search import Search
from attacks.untangle.spans import Span
from fedsim import AttackContext, Observation, Reconstruction, Training
from fedsim.attack.local_run import LocalRun
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.pipeline import AttackRun
from fedsim.base.progress import untracked
from fedsim.base.tensors import choose_device
from fedsim.config.schema import DEFAULT_MODELS, PluginEntry
from fedsim.data.clients import load_clients
from fedsim.data.records import PAIR_SEPARATOR, Language, Record
from fedsim.data.source import DataSource
from fedsim.defense.agreed import AgreedModel
from fedsim.models.hub import load_tokenizer
from fedsim.runtime.memory import own_peak_bytes
from fedsim.scoring.scores import Scorer
from fedsim.store.folder import RunFolder
from fedsim.store.truth import read_truth
from fedsim.workflow.results import update_results

SOURCES = {
    "legal": "indian_legal_ner/NER_DEV_JUDGEMENT.json",
    "clinical": "asq_phi/synthetic_clinical_queries.txt",
    "pubmed": "ncbi_disease/train.tsv",
    "resumes": "resume_ner_zh/train.char.bmes",
    "indictments": "cail2021_ie/xxcq_small.json",
    "questions": "cmedqaner/train.json",
    "cola": "cola/in_domain_train.tsv",
    "sst2": "sst2/dev.tsv",
    "reviews": "rotten_tomatoes/rt-polarity.pos",
}
Trace = list[tuple[float, list[list[int]]]]
CODES = tuple("abcdef")
CONLL_TAGS = ("O", *(f"{part}-{kind}" for kind in ("MISC", "PER", "ORG", "LOC") for part in "BI"))
CONLL_TYPES = {
    **dict.fromkeys(("JUDGE", "PETITIONER", "RESPONDENT", "WITNESS", "OTHER_PERSON"), "PER"),
    **{"COURT": "ORG", "ORG": "ORG", "GPE": "LOC", "STATUTE": "MISC"},
}


@dataclass(frozen=True)
class Setting:
    size: int
    # The batches take turns among these. Where they have no classes, a record's class is drawn at random.
    sources: tuple[str, ...] = ("legal", "clinical", "pubmed")
    task: str = "classification"
    language: Language = "en"
    model: str | None = None
    tokens: tuple[int, int] = (40, 80)
    batches: int = 5
    # The most records that a client holds beside the batch.
    others: int | None = None
    defenses: tuple[dict[str, Any], ...] = ()
    training: dict[str, Any] = field(default_factory=dict)
    # Rounds of training before the captures.
    warm_up: int = 0
    # Whether each record joins two of the source's texts, as a pair.
    pairs: bool = False


DROPOUT: dict[str, Any] = {"dropout": None}
FROZEN = ({"name": "freeze_embeddings"},)
FROZEN_A = ({"name": "lora", "freeze_a": True},)
PAIRS = Setting(4, tokens=(10, 40), pairs=True)
COLA = Setting(32, ("cola",), tokens=(3, 80))
SETTINGS = {
    "1": Setting(1),
    "8": Setting(8),
    "8-zh": Setting(8, ("resumes", "indictments", "questions"), language="zh"),
    "8-dropout": Setting(8, training=DROPOUT),
    "8-dropout-ner": Setting(8, task="ner", training=DROPOUT),
    "8-frozen": Setting(8, defenses=FROZEN),
    "cola-32": COLA,
    "cola-32-dropout-frozen": replace(COLA, defenses=FROZEN, training=DROPOUT),
    **{str(size): Setting(size) for size in (16, 32, 64)},
    "16-dropout": Setting(16, training=DROPOUT),
    "cola-8": replace(COLA, size=8),
    "sst2-8": Setting(8, ("sst2",), tokens=(3, 80)),
    "reviews-8": Setting(8, ("reviews",), tokens=(3, 80)),
    "8-builtin": Setting(8, ("builtin:medical", "builtin:legal", "builtin:resume"), "ner", tokens=(3, 256)),
    "8-sst2": Setting(8, ("sst2",), model="distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "8-conll": Setting(8, ("legal",), "ner", model="dslim/bert-base-NER"),
    **{f"1-long-{length}": Setting(1, training={"max_length": length}) for length in (256, 512)},
    **{
        f"2-{optimizer}-{steps}": Setting(
            2, training={"upload": "weights", "optimizer": optimizer, "lr": lr, "steps": steps}
        )
        for optimizer, lr in (("sgd", 1e-2), ("adamw", 5e-5))
        for steps in (1, 5)
    },
    "16-adamw-4": Setting(16, training={"upload": "weights", "optimizer": "adamw", "lr": 5e-5, "steps": 4}),
    "8-adamw-1": Setting(8, training={"upload": "weights", "optimizer": "adamw", "lr": 5e-5}),
    **{
        f"{size}-pruned-{method}": Setting(size, defenses=({"name": "prune", "method": method},))
        for method in ("random", "magnitude")
        for size in (1, 8)
    },
    "4-lora-later": Setting(4, defenses=({"name": "lora"},), warm_up=4),
    "1-lora": Setting(1, defenses=({"name": "lora"},)),
    "1-lora-later": Setting(1, defenses=({"name": "lora"},), warm_up=4),
    "1-lora-later-dropout": Setting(1, defenses=({"name": "lora"},), warm_up=4, training=DROPOUT),
    "1-lora-embeddings": Setting(1, defenses=({"name": "lora", "train_embeddings": True},)),
    "1-lora-frozen-a": Setting(1, tokens=(20, 48), defenses=FROZEN_A, warm_up=4),
    "1-lora-frozen-a-dropout": Setting(1, tokens=(20, 48), defenses=FROZEN_A, warm_up=4, training=DROPOUT),
    "4-pairs": PAIRS,
    "4-pairs-dropout": replace(PAIRS, training=DROPOUT),
    "4-pairs-distilbert": replace(PAIRS, model="distilbert/distilbert-base-uncased"),
    "4-modernbert": Setting(4, model="answerdotai/ModernBERT-base"),
}
DECODERS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}
_WRITING = Setting(8, task="causal_lm", tokens=(34, 46), others=100)
_ADAPTED = replace(
    _WRITING, size=1, tokens=(22, 26), defenses=({"name": "lora", "rank": 32, "alpha": 64},), warm_up=4
)
SETTINGS |= {
    f"{name}-{row}": replace(setting, model=model)
    for name, model in DECODERS.items()
    for row, setting in {
        "8": _WRITING,
        "24": replace(_WRITING, size=24),
        "128-cola": replace(_WRITING, size=128, sources=("cola",), tokens=(3, 80)),
        "8-dropout": replace(_WRITING, training=DROPOUT),
        "4-sgd-2": replace(_WRITING, size=4, training={"upload": "weights", "steps": 2}),
        "8-adamw-1": replace(_WRITING, training={"upload": "weights", "optimizer": "adamw", "lr": 5e-5}),
        "1-lora-later": _ADAPTED,
        **{f"{size}-lora-later": replace(_ADAPTED, size=size, sources=("pubmed",)) for size in (4, 16)},
    }.items()
}


def unlinked(linker: Linker, draft: Draft, encoder: Encoder, spans: list[Span], *_: torch.Tensor) -> Draft:
    """Repair still needs the gradients that linking computes."""
    linker._gains(draft, encoder, spans)
    return draft


def unrepaired(evaluation: Evaluation, *others: Any) -> Repair:
    """Later stages still need the threshold that repair computes."""
    return replace(repair(evaluation, *others), draft=evaluation.draft, scores=evaluation.scores)


# For each stage, the names in attacks.untangle that are replaced to turn it off.
STAGES: dict[str, dict[str, object]] = {
    "adam-inversion": {"without_adam": lambda *_: None},
    "completion": {"adam._ITERATIONS": 0},
    "pursuit": {"vocabulary.pursue_tokens": lambda gradient, *_: gradient.new_empty(0, dtype=torch.long)},
    "orthogonality": {"placement._Rows.place_singletons": lambda *_: 0},
    "equal-rows": {"placement._equal_rows": lambda tokens, positions: (tokens @ positions.T).bool() & False},
    "correlation": {"placement.fit_links": lambda *_: None},
    "attention-rows": {"placement.attention_rows": lambda *_: []},
    "dropout-masks": {"placement.unmasked": lambda *_: None},
    "input-fit": {"placement.links_from_inputs": lambda *_: None},
    "adam-steps": {"placement.steps_of": lambda view, tokens: torch.full_like(tokens, -1)},
    "faint-adam": {"placement.by_steps": lambda links, linked, _: torch.zeros_like(linked)},
    "faint-sgd": {"placement.by_orthogonality": lambda links, linked, _: torch.zeros_like(linked)},
    "coverage": {"draft._each_once": lambda odds, *_: odds},
    "anchors": {"find_anchors": lambda *_: None},
    "drift": {"anchors.splitting._without_drift": lambda rows, *_: rows},
    "value-evidence": {"anchors.sweeps.Sweeps._by_values": lambda _, total: total.new_zeros(())},
    "ordering": {"anchors.records.ordered": lambda equation, anchors, beliefs, *_: beliefs},
    "anchor-certificates": {"anchors.records.proves": lambda *_: False},
    "gains": {"spans.learn_gains": lambda matrix, *_: Gains(matrix, torch.ones_like(matrix[0]))},
    "refit-gains": {"search.Search._refit_gains": lambda _: None},
    "linking": {"linking.Linker.step": unlinked},
    "exchanges": {"linking.partition": lambda evidence, positions, _: partition(evidence, positions)},
    "span-certificates": {"search.certified_records": lambda *_: []},
    "repair": {"search.repair": unrepaired},
    "shifts": {"search.Search._shifted": lambda _, evaluation: evaluation},
    "ends": {
        f"ends.Ends.{name}": lambda ends, draft, *_: (draft, torch.arange(draft.size).to(draft.tokens))
        for name in ("move", "stretch")
    },
    "stretching": {"search.Search._stretched": property(lambda _: False, lambda *_: None)},
    "counting": {
        "chains.counting.Counts.leverage": lambda counts, *_: torch.rand_like(counts.words, dtype=torch.float)
    },
    "recounting": {"chains.search.ChainSearch._recount": lambda *_: None},
}


@contextmanager
def without(stage: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        for name, replacement in (STAGES[stage] if stage else {}).items():
            stack.enter_context(mock.patch(f"attacks.untangle.{name}", replacement))
        yield


def load_pools(
    setting: Setting, data: Path, model: str, tuning: bool
) -> tuple[list[list[Record]], list[str]]:
    """For each source, its records of the right length in a fixed random order, and the labels."""
    has_classes = setting.sources[0] in ("cola", "sst2")
    sources = {
        str(number): DataSource(path=str(data / SOURCES[name]) if name in SOURCES else name)
        for number, name in enumerate(setting.sources)
    }
    task: str = "classification" if has_classes else "ner" if setting.task == "ner" else "mlm"
    loaded = load_clients(sources, task=task, language=setting.language, split=(1, 0, 0), seed=0)
    tokenizer, rng, pools = load_tokenizer(model), random.Random(0 if tuning else 1), []
    for client in loaded.clients:
        records = list(client.splits.train)
        records = records[: len(records) // 4] if tuning else records[len(records) // 4 :]
        if "max_length" in setting.training:
            starts = range(0, len(records) - 20, 20)
            records = [Record(" ".join(each.text for each in records[at : at + 20])) for at in starts]
        else:
            lowest, highest = setting.tokens
            records = [
                each
                for each in records
                if lowest <= len(tokenizer(each.text, verbose=False).input_ids) <= highest
            ]
        if setting.pairs:
            # Neighbours in a file share many words, as the texts of a real pair do.
            halves = zip(records[::2], records[1::2], strict=False)
            records = [Record(first.text + PAIR_SEPARATOR + second.text) for first, second in halves]
        rng.shuffle(records)
        pools.append([each if has_classes else replace(each, label=rng.choice("01")) for each in records])
    if setting.task == "multilabel":
        return [[each.with_labels(rng.sample(CODES, 2)) for each in pool] for pool in pools], list(CODES)
    if setting.task in ("mlm", "causal_lm"):
        return pools, []
    if model == "dslim/bert-base-NER":
        return [list(map(with_conll_types, pool)) for pool in pools], list(CONLL_TAGS)
    return pools, list(loaded.labels) if task == setting.task else ["0", "1"]


def with_conll_types(record: Record) -> Record:
    known = [
        each._replace(type=CONLL_TYPES[each.type]) for each in record.entities if each.type in CONLL_TYPES
    ]
    return replace(record, entities=tuple(known))


def capture(setting: Setting, data: Path, path: Path, tuning: bool) -> None:
    model = setting.model or DEFAULT_MODELS[setting.language]
    pools, labels = load_pools(setting, data, model, tuning)
    plan = AgreedModel(
        name=model, task=setting.task, language=setting.language, labels=tuple(labels), pairs=setting.pairs
    )
    local_run = LocalRun(path, plan, [PluginEntry(**each) for each in setting.defenses])
    training = Training(**{"batch_size": setting.size, "dropout": 0, **setting.training})
    count = setting.size * training.steps
    if tuning:
        # A quarter of the shortest file does not fill the largest batches.
        pools = [pool for pool in pools if len(pool) >= count] or pools
    if setting.warm_up:
        local_run.warm_up([pools[0][-4 * step :][:4] for step in range(1, setting.warm_up + 1)], lr=5e-5)
    for batch, pool in zip(range(setting.batches), itertools.cycle(pools)):
        start = batch // len(pools) * count
        if len(pool) < start + count:
            raise SystemExit(f"A source has only {len(pool)} records of this length.")
        others = (pool[:start] + pool[start + count :])[: setting.others]
        local_run.capture(f"batch{batch}", pool[start : start + count], training, others, seed=batch)


class Traced(Untangle):
    """Keeps the best answer after each round, with the seconds that had passed."""

    traces: ClassVar[list[Trace]] = []

    def reconstruct(self, observation: Observation, context: AttackContext) -> Reconstruction:
        self.traces.append([(time.monotonic(), [])])
        result = super().reconstruct(observation, context)
        self.traces[-1].append((time.monotonic(), [list(ids) for ids in result.ids or ()]))
        return result

    def _search(
        self, search: Search | ChainSearch, context: AttackContext, notes: list[str]
    ) -> Reconstruction:
        def keep(*progress: float) -> None:
            self.traces[-1].append((time.monotonic(), [each.tokens for each in search.found]))

        keep()
        return super()._search(search, replace(context, progress=keep), notes)


def attack(path: Path, stage: str | None) -> tuple[int, list[Trace]]:
    """With `stage` turned off. Returns the peak of memory, so it needs a process of its own."""
    folder = RunFolder(path)
    work = AttackRun("untangle", Traced(), folder, CaptureFolder(folder.captures), 0, choose_device("auto"))
    with without(stage):
        work.run(untracked)
    return own_peak_bytes(), Traced.traces


def score_after(folder: RunFolder, traces: list[Trace], seconds: float) -> float:
    """The mean ROUGE-L, had each attack been stopped then."""
    scores = []
    for observation, trace in zip(CaptureFolder(folder.captures).observations(), traces, strict=True):
        found = [ids for at, ids in trace if at - trace[0][0] <= seconds][-1]
        truth = read_truth(folder, observation.contributors, 1)
        assert truth
        scorer = Scorer([truth], observation.tokenizer, observation.training.max_length)
        scores.append(scorer.score_records(found).scores.rougeL or 0.0)
    return statistics.mean(scores)


def describe(folder: RunFolder) -> str:
    rows = update_results(folder).as_data()["attacks"]
    if unfinished := [row for row in rows if row["status"] != "ok"]:
        return f"{unfinished[0]['status']}: {unfinished[0]['reason']}"

    def mean(score: str, tables: list[dict[str, Any]] = rows) -> str:
        values = [table[score] for table in tables if table[score] is not None]
        return f"{statistics.mean(values):.1f}" if values else "-"

    certified = wrong = tokens = 0
    for row in rows:
        truth = read_truth(folder, row["contributors"], 1)
        assert truth
        tokens += sum(len(record.ids) for record in truth.records)
        claimed = list(itertools.compress(row["texts"], row["certified"]))
        certified += len(claimed)
        wrong += sum(text not in [record["truth"] for record in row["records"]] for text in claimed)
    chance = [row["chance"] for row in rows]
    return (
        f"{tokens // len(rows)} tokens, ROUGE-L {mean('rougeL')} (chance {mean('rougeL', chance)}; "
        f"batches {[round(row['rougeL']) for row in rows]}), ROUGE-1 {mean('rouge1')}, NERR {mean('nerr')}, "
        f"anywhere {mean('nerr_anywhere')} (chance {mean('nerr_anywhere', chance)}), exact {mean('exact')}, "
        f"certified {certified} ({wrong} wrong), rounds {[row['steps_run'] for row in rows]}, "
        f"{mean('seconds')} s (at most {max(row['seconds'] for row in rows):.0f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(SETTINGS)}")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--batches", type=int, default=Setting.batches)
    parser.add_argument(
        "--without", nargs="*", default=[], choices=STAGES, help="also score with each of these turned off"
    )
    parser.add_argument("--after", type=float, nargs="*", default=[], help="also score at these times")
    args = parser.parse_args()
    for name in args.rows or SETTINGS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = RunFolder(Path(scratch))
            capture(replace(SETTINGS[name], batches=args.batches), args.data, folder.path, args.tuning)
            for stage in [None, *args.without]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    peak, traces = pool.submit(attack, folder.path, stage).result()
                title = f"{name} without {stage}" if stage else name
                print(f"{title}: {describe(folder)}, {peak / 1e9:.1f} GB", flush=True)
                for seconds in args.after:
                    print(f"  after {seconds:g} s: {score_after(folder, traces, seconds):.1f}", flush=True)


if __name__ == "__main__":
    main()
