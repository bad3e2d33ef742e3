"""`fedsim audit-model`: whether a fine-tuned model tells which records it was trained on."""

import random
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from pydantic import Field

from fedsim.attack.loading import PlannedAttack, load_attack
from fedsim.attack.released import Released
from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError
from fedsim.base.options import Options
from fedsim.base.tensors import Tensors, choose_device
from fedsim.config.schema import DEFAULT_RISK_LIMIT, Device, LongText, PluginEntry, RiskLimit, Seed
from fedsim.config.validation import validate
from fedsim.data.corpus import Corpus, read_for
from fedsim.data.encoding import IGNORED, Encoded, as_given
from fedsim.data.people import places_by_person
from fedsim.data.records import Language
from fedsim.data.source import Column, DataSource
from fedsim.data.tasks import TaskName, find_task
from fedsim.decision.gate import Gate
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.trained import PLAN
from fedsim.display.summary import show_results
from fedsim.foreign.declared import Declared
from fedsim.foreign.recorder import Recorder
from fedsim.models import Model
from fedsim.models.building import task_of
from fedsim.models.families import family_of
from fedsim.models.hub import hub_access, load_model_config, load_tokenizer
from fedsim.models.names import is_adapter_tensor
from fedsim.models.weight_files import read_weights
from fedsim.report.page import write_report
from fedsim.store.attack_result import RELEASED
from fedsim.store.evidence import MEMBERSHIP_METRICS
from fedsim.store.folder import RunFolder, refuse_existing
from fedsim.store.lock import locked
from fedsim.store.results import ClientSummary, Results
from fedsim.store.truth import TrueRecord, Truth
from fedsim.training.batches import Batch
from fedsim.training.local import train_locally
from fedsim.training.settings import Training
from fedsim.workflow.compared import Compared, compare
from fedsim.workflow.rebuilt import load_rebuilt, plan_to_rebuild
from fedsim.workflow.results import update_results
from fedsim.workflow.saved import plan_for
from fedsim.workflow.stage import AttackStage
from fedsim.workflow.tuned import Tuned, load_tuned, load_tuned_file, read_tuned

# The one client of the results.
_CLIENT = "model"
_FILE_OPTIONS = DataSource.model_fields.keys() - {"path", "partition"}
# The control trains one epoch on so many unused records, at the rates that are usual for a whole model and
# for adapters or a head.
_CONTROL_RECORDS, _CONTROL_BATCH, _CONTROL_RATES = 48, 16, (5e-5, 3e-4)
# Where `max_length` is not given. The control then shows whether the test survives a wrong one.
_USUAL_LENGTH = 128


class ModelSettings(Options):
    """The keys of `--set`, beside a data source's, which hold for both files."""

    # None: that of the model's head.
    task: TaskName | None = None
    # None: as many as the model reads.
    max_length: int | None = Field(None, ge=3)
    long_text: LongText | None = None
    answers_only: bool = False
    chat_template: str | None = None
    # As for `audit`.
    segment_ids: bool = True
    labels: tuple[Column, ...] | None = None
    label_map: dict[Column, Column | None] = Field(default_factory=dict)
    language: Language = "en"
    risk_limit: RiskLimit = DEFAULT_RISK_LIMIT
    seed: Seed = 0
    device: Device = "auto"
    offline: bool = False
    # A data source's keys for one file alone.
    trained: dict[str, object] = Field(default_factory=dict)
    unused: dict[str, object] = Field(default_factory=dict)


def check_gate(gate: Gate) -> Gate:
    if gate.observer != RELEASED:
        raise InputError(f"A model alone has one observer, `{RELEASED}`. Drop --observer.")
    if any(kinds != ("membership",) for kinds in gate.needs):
        raise InputError(f"This is a test of membership. Gate on {' or '.join(MEMBERSHIP_METRICS)}.")
    return gate


def audit_model(
    name: str, base: str, files: tuple[str, str], out: Path | None, options: Mapping[str, object]
) -> Results:
    """`files` are the records that were trained on, and those that were not."""
    shared = {key: value for key, value in options.items() if key in _FILE_OPTIONS}
    settings = validate(ModelSettings, {key: options[key] for key in options.keys() - shared}, "--set")
    trained, unused = (
        validate(DataSource, {**shared, **own, "path": path}, "--set")
        for path, own in zip(files, (settings.trained, settings.unused), strict=True)
    )
    if out:
        refuse_existing(out)
    with hub_access(settings.offline):
        settings = _with_its_own_settings(settings, name)
        plan, tuned, corpora = _load(name, base, (trained, unused), settings)
    length = settings.max_length or family_of(tuned.model.config).longest_input(tuned.model)
    # `max_length` alone says where the training truncated.
    long_text = settings.long_text or ("truncate" if settings.max_length else None)
    reading = settings.model_dump(include={"label_map", "answers_only", "chat_template"})
    plan = plan.model_copy(update={"long_text": long_text, **reading})
    records = compare(corpora, plan, plan.for_the_task(tuned.tokenizer), length)
    for warning in records.warnings:
        terminal.warn(warning)
    # An outsider knows no setting. One step of 1 makes the update the plain difference of the weights.
    declared = Declared(
        batch_size=1,
        steps=1,
        optimizer="sgd",
        lr=1,
        max_length=length,
        language=settings.language,
        pairs=any(len(each.parts) == 2 for each in corpora[0].records),
        segment_ids=settings.segment_ids,
    )
    folder = _store(out, tuned, declared, records.trained, records.unused)
    config: dict[str, object] = {
        "model": str(Path(name).absolute()) if Path(name).exists() else name,
        "base": base,
        "task": plan.task,
    }
    config |= settings.model_dump(include={"language", "risk_limit"})
    names = ["confirm", *(["extract"] if plan.objective.is_causal else [])]
    config |= {
        "max_length": length,
        "long_text": long_text,
        "observers": [RELEASED],
        "defenses": [],
        "attacks": [{"name": each} for each in names],
    }
    described = {"path": str(folder.path), "config": config, "warnings": records.warnings}
    attacks = [
        PlannedAttack(entry, load_attack(entry), []) for entry in map(PluginEntry.model_validate, names)
    ]
    stage = AttackStage(attacks, settings.seed, settings.device, observer=Released())
    with locked(folder.path):
        update_results(folder, **described, clients=[_summary(records)], status="interrupted")
        try:
            failures = stage.run(folder)
            if not failures and not any(each.leak for each in update_results(folder).attacks):
                failures = _run_control(
                    folder, replace(stage, attacks=attacks[:1]), tuned, declared, records, settings
                )
            error = "\n".join(failures) or None
            update_results(folder, status="failed" if error else "complete", error=error)
        finally:
            results = Results.load(folder.results)
            write_report(folder.report, results)
    show_results(results, folder)
    if error:
        raise RunError(error)
    return results


def _with_its_own_settings(settings: ModelSettings, name: str) -> ModelSettings:
    """A model that fedsim saved says how it read its records."""
    if not Path(name, PLAN).is_file():
        return settings
    plan, length = AgreedModel.load(Path(name, PLAN)), load_tokenizer(name).model_max_length
    own: dict[str, object] = plan.model_dump(
        include={"long_text", "label_map", "answers_only", "chat_template"}
    )
    # A tokenizer without a limit states a huge one.
    own |= {"max_length": length} if length <= load_model_config(name).max_position_embeddings else {}
    return settings.model_copy(update={key: own[key] for key in own.keys() - settings.model_fields_set})


def _load(
    name: str, base: str, sources: tuple[DataSource, DataSource], settings: ModelSettings
) -> tuple[AgreedModel, Tuned, tuple[Corpus, Corpus]]:
    def read(task: str) -> tuple[Corpus, Corpus]:
        trained, unused = (read_for(find_task(task), each, settings.language) for each in sources)
        return trained, unused

    def named(plan: AgreedModel) -> AgreedModel:
        if settings.labels and not len(settings.labels) == len(set(settings.labels)) == len(plan.labels):
            raise InputError(
                f"`labels` must give each of the {len(plan.labels)} outputs of '{name}' a name of its own."
            )
        return plan.model_copy(
            update={"labels": settings.labels or plan.labels, "language": settings.language}
        )

    if (path := Path(name)).is_file():
        plan = named(plan_for(arrays := read_weights(path), path, base, settings.task))
        return plan, load_tuned_file(plan, path, arrays, settings.max_length), read(plan.task)
    if rebuilt := plan_to_rebuild(name, base, settings.task, settings.labels):
        return rebuilt, load_rebuilt(rebuilt, name), read(rebuilt.task)
    folder, checkpoint, task = read_tuned(name, base, settings.task)
    corpora = read(task)
    # An adapter does not say which loss its head had.
    if (
        not settings.task
        and checkpoint.suits("multilabel")
        and any(each.labels for each in corpora[0].records)
    ):
        corpora = read(task := "multilabel")
    plan = AgreedModel(
        name=checkpoint.base,
        task=task,
        language=settings.language,
        labels=checkpoint.labels or (),
        adapter=checkpoint.adapter,
        adapter_folder=None if checkpoint.adapter is None else folder,
    )
    return named(plan), load_tuned(named(plan), base, settings.max_length), corpora


def _summary(records: Compared) -> ClientSummary:
    sides = {"train": records.trained, "test": records.unused}
    return ClientSummary(
        name=_CLIENT,
        records={part: len(each) for part, each in sides.items()},
        people={part: len(places_by_person(one.person for one in each)) for part, each in sides.items()},
        unit=records.unit,
    )


def _store(
    out: Path | None, tuned: Tuned, declared: Declared, trained: list[TrueRecord], unused: list[TrueRecord]
) -> RunFolder:
    """As `fedsim import` stores one round, with its truth."""
    recorder = Recorder(tuned.model, tuned.tokenizer, declared, built_by=tuned.tunings)
    folder = recorder.open(out)
    reply = recorder.describe({_CLIENT: None}, recorder.sent(1, tuned.first), tuned.last)
    recorder.keep([reply._replace(weaknesses=tuned.weaknesses)])
    recorder.finish(tuned.last)
    # The control trains this model, on the segment ids that its weights have shown.
    config, plan = tuned.model.config, recorder.plan
    family_of(config).set_segments(config, tuned.tokenizer if plan.pairs and plan.segment_ids else None)
    Truth(batches=[trained], chance_batches=[], others=unused).save(folder.truth(_CLIENT, 1))
    return folder


def _run_control(
    folder: RunFolder,
    stage: AttackStage,
    tuned: Tuned,
    declared: Declared,
    records: Compared,
    settings: ModelSettings,
) -> list[str]:
    """The same test, after a brief training of the same tensors on records that are known."""
    people = places_by_person(each.person for each in records.unused)
    random.Random(settings.seed).shuffle(people)
    members: list[TrueRecord] = []
    others: list[TrueRecord] = []
    for number, places in enumerate(people[: 4 * _CONTROL_RECORDS]):
        is_member = number % 2 and len(members) < _CONTROL_RECORDS
        (members if is_member else others).extend(records.unused[place] for place in places)
    if not members:
        return []
    terminal.say(
        "The control: the same test after a brief training of the base on some of the unused records"
    )
    last = _trained_briefly(tuned, members, settings)
    try:
        _store(folder.control.path, replace(tuned, last=last, weaknesses=()), declared, members, others)
        return [f"Control: {line}" for line in stage.run(folder.control)]
    finally:
        shutil.rmtree(folder.control.captures, ignore_errors=True)


def _trained_briefly(tuned: Tuned, records: Sequence[TrueRecord], settings: ModelSettings) -> Tensors:
    model, length = tuned.model.to(choose_device(settings.device)), settings.max_length or _USUAL_LENGTH
    task = task_of(model)
    encoded = [_cut(_labelled(each, model), length, task.per_token) for each in records]
    encoded = as_given(encoded, tuned.tokenizer, task.name, settings.seed)
    starts = range(0, len(encoded), _CONTROL_BATCH)
    batches = [Batch.of(encoded[start:][:_CONTROL_BATCH], model) for start in starts]
    family = family_of(model.config)
    is_whole = any(family.is_in_encoder(name) and not is_adapter_tensor(name) for name in tuned.first)
    training = Training(upload="weights", optimizer="adamw", lr=_CONTROL_RATES[not is_whole])
    model.load_state_dict(tuned.first, strict=False)
    return {name: each.cpu() for name, each in train_locally(model, batches, training, settings.seed).items()}


@torch.no_grad()
def _labelled(record: TrueRecord, model: Model) -> Encoded:
    """Without labels of its own, with those that the fine-tuned model gives it."""
    task, encoded = task_of(model), record.encoded()
    if record.labels or task.is_self_supervised:
        return encoded
    count = len(record.ids) if task.per_token else task.choices(model.config.num_labels)[0]
    batch = Batch.of([replace(encoded, labels=[0] * count)], model)
    labels = task.predict(batch.logits(model.eval()))[0].tolist()
    return replace(encoded, labels=[IGNORED, *labels[1:-1], IGNORED] if task.per_token else labels)


def _cut(record: Encoded, length: int, per_token: bool) -> Encoded:
    def cut(items: list[int]) -> list[int]:
        return items[:-1][: length - 1] + items[-1:]

    return replace(record, ids=cut(record.ids), labels=cut(record.labels) if per_token else record.labels)
