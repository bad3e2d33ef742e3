"""The tables of docs/removing-names.md: identifiers read, people confirmed and utility, under each defense.

python -m benchmarks.removing_names DATA FOLDER [en] [zh] [--seeds 0 1 2] [--rows ROW ...]

DATA holds ASQ-PHI and MultiPriv's Chinese profiles, under the names below. FOLDER keeps the Chinese models
and each result, and those that it holds are reused. It needs fedsim[presidio], and spaCy's en_core_web_lg and
zh_core_web_sm.
"""

import argparse
import json
import math
import random
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from fedsim import AgreedModel, Language, Model, Record, Training, seeded
from fedsim.attack.contract import TINY_MODEL
from fedsim.attack.loading import load_attack
from fedsim.attack.local_run import LocalRun
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.pipeline import AttackRun
from fedsim.base.progress import untracked
from fedsim.client.round import load_weights
from fedsim.config.schema import DEFAULT_MODELS, PluginEntry
from fedsim.data.corpus import read_corpus
from fedsim.data.encoding import encode
from fedsim.data.source import DataSource
from fedsim.data.tags import tag_set
from fedsim.store.evidence import Count
from fedsim.store.results import Results
from fedsim.training.evaluation import evaluate
from fedsim.workflow.results import update_results

ASQ_PHI, PROFILES = "asq_phi/synthetic_clinical_queries.txt", "multipriv_zh/data_person_1000_zh.json"
IDENTIFIERS = ["name", "location", "idCardNumbers", "emailAddress", "phoneNumbers", "doctor"]
TRAINING = Training(
    upload="weights", optimizer="adamw", lr=1e-3, batch_size=16, max_length=128, sampling="epochs"
)
EPOCHS, UPDATES_READ = 8, 2
# Profiles that are never audited. They train the Chinese detector.
TAGGER_RECORDS = 128


class Case(NamedTuple):
    language: Language
    model: str
    records: list[Record]
    # So many train, and as many others are kept out.
    people: int
    # Of an update that is attacked for its text.
    batch_size: int
    tagger: str
    spacy_model: str

    @property
    def defenses(self) -> dict[str, list[dict[str, Any]]]:
        made_up = {"name": "scrub", "method": "surrogate"}
        return {
            "raw": [],
            "marked-mask": [{"name": "scrub"}],
            "marked": [made_up],
            "presidio": [{**made_up, "detector": "presidio", "spacy_model": self.spacy_model}],
            "model": [{**made_up, "detector": self.tagger}],
            "replace_tokens": [{"name": "replace_tokens"}],
            "private_head": [{"name": "private_head", "target_epsilon": 3}],
        }


def english(data: Path, folder: Path) -> Case:
    records = read_corpus(DataSource(path=str(data / ASQ_PHI)), "en").records
    return Case("en", TINY_MODEL, records, 160, 4, "dslim/bert-base-NER", "en_core_web_lg")


def chinese(data: Path, folder: Path) -> Case:
    source = {"path": str(data / PROFILES), "text": "naturalParagraph", "sensitive": {"columns": IDENTIFIERS}}
    records = read_corpus(DataSource.model_validate(source), "zh").records
    tagged = [Record(each.text, entities=each.sensitive) for each in records]
    audited, annotated = tagged[:-TAGGER_RECORDS], tagged[-TAGGER_RECORDS:]
    small, tagger = folder / "small-chinese", folder / "tagger"
    if not tagger.exists():
        write_small_chinese(small)
        plan = plan_for(str(small), "zh", annotated, 0)
        trained(plan, [], annotated, 0, 2 * EPOCHS).save_pretrained(tagger)  # type: ignore[operator]
        tokenizer = plan.tokenizer()
        tokenizer.model_max_length = TRAINING.max_length
        tokenizer.save_pretrained(tagger)
    return Case("zh", str(small), audited, 112, 1, str(tagger), "zh_core_web_sm")


def write_small_chinese(out: Path) -> None:
    """The tiny BERT's shape, with random layers, and the main components of BERT-base's Chinese words."""
    words = (
        transformers.AutoModel.from_pretrained(DEFAULT_MODELS["zh"]).get_input_embeddings().weight.detach()
    )
    config = transformers.AutoConfig.from_pretrained(TINY_MODEL, vocab_size=len(words))
    with seeded(0):
        model = transformers.AutoModel.from_config(config)
    centred = words - words.mean(0)
    main = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[: config.hidden_size].T
    model.get_input_embeddings().weight.data = main * (config.initializer_range / main.std())
    model.save_pretrained(out)
    transformers.AutoTokenizer.from_pretrained(DEFAULT_MODELS["zh"]).save_pretrained(out)


def plan_for(model: str, language: Language, records: Sequence[Record], seed: int) -> AgreedModel:
    labels = tag_set(entity.type for record in records for entity in record.entities)
    return AgreedModel(name=model, task="ner", language=language, labels=tuple(labels), seed=seed)


def epochs(count: int, records: Sequence[Record]) -> Training:
    return TRAINING.replace(steps=count * math.ceil(len(records) / TRAINING.batch_size))


def trained(
    plan: AgreedModel, defenses: Sequence[PluginEntry], records: Sequence[Record], seed: int, count: int
) -> Model:
    with tempfile.TemporaryDirectory() as scratch:
        run = LocalRun(Path(scratch), plan, defenses, device="cpu")
        load_weights(model := run.plan.build(), run.capture("a", records, epochs(count, records), seed=seed))
    return model


def attacked(run: LocalRun, name: str, seed: int) -> Results:
    attack, captures = load_attack(PluginEntry(name=name)), CaptureFolder(run.folder.captures)
    AttackRun(name, attack, run.folder, captures, seed, torch.device("cpu")).run(untracked)
    results = update_results(run.folder)
    assert all(each.outcome.status != "failed" for each in results.attacks), results.attacks[0].outcome.reason
    return results


def measure(case: Case, defenses: Sequence[PluginEntry], seed: int, scratch: Path) -> dict[str, Any]:
    records = random.Random(seed).sample(case.records, 2 * case.people)
    train, unused = records[: case.people], records[case.people :]
    plan = plan_for(case.model, case.language, case.records, seed)
    test = encode(unused, plan.tokenizer(), task="ner", labels=plan.labels, max_length=TRAINING.max_length)
    utility = evaluate(trained(plan, defenses, train, seed, EPOCHS), test, "ner", plan.labels).score
    first = LocalRun(scratch / "first", plan, defenses, device="cpu")
    first.capture("a", train, epochs(1, train), unused, seed)
    results = attacked(first, "confirm", seed)
    (row,), (verdict,) = results.attacks, results.verdicts
    assert row.membership
    found = {
        "F1": utility,
        "Confirmed": 100 * row.membership.exposed_share[0],
        "AUC": row.membership.best_auc,
    }
    if row.linking:
        found |= {"Lineups": 100 * row.linking.rate, "By chance": 100 * row.linking.chance}
    if verdict.rewriting:
        left = verdict.rewriting.identifiers
        found |= {
            "Missed": 100 * left.missed / left.marked,
            "In part": 100 * left.missed_in_part / left.marked,
        }
    steps = LocalRun(scratch / "steps", plan, defenses, device="cpu")
    one_step = Training(batch_size=case.batch_size, max_length=TRAINING.max_length, dropout=0)
    for number in range(UPDATES_READ):
        steps.capture(
            str(number), train[number * case.batch_size :][: case.batch_size], one_step, unused, seed
        )
    rows = attacked(steps, "untangle", seed).attacks
    read = Count.total(count for each in rows if each.text for count in each.text.exposed_spans.values())
    return found | {"read": [read.exposed, read.of]}


def line(name: str, seeds: Sequence[Mapping[str, Any]]) -> str:
    def cell(key: str, digits: int = 0) -> str:
        if not (values := [each[key] for each in seeds if key in each]):
            return "–"
        return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"

    read, of = (sum(each["read"][side] for each in seeds) for side in (0, 1))
    cells = [
        cell("Missed"),
        cell("In part"),
        f"{read} of {of}" if of else "–",
        cell("Confirmed"),
        cell("AUC", 2),
    ]
    return f"| {name} | {' | '.join([*cells, cell('Lineups'), cell('By chance'), cell('F1')])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("languages", nargs="*", default=["en", "zh"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rows", nargs="+")
    options = parser.parse_args()
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for language in options.languages:
        case = {"en": english, "zh": chinese}[language](options.data, folder)
        print(f"| {language} | Missed | In part | Read | Confirmed | AUC | Lineups | By chance | F1 |")
        for name in options.rows or case.defenses:
            files = {seed: folder / f"{language}-{name}-{seed}.json" for seed in options.seeds}
            for seed in (seed for seed, file in files.items() if not file.exists()):
                defenses = list(map(PluginEntry.model_validate, case.defenses[name]))
                with tempfile.TemporaryDirectory() as scratch:
                    files[seed].write_text(json.dumps(measure(case, defenses, seed, Path(scratch))))
            print(line(name, [json.loads(file.read_text()) for file in files.values()]), flush=True)


if __name__ == "__main__":
    main()
