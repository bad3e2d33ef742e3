"""Bringing the data's labels to those of a trained head."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fedsim.base.errors import InputError, suggest
from fedsim.data.notes import excerpt, listed
from fedsim.data.records import Record
from fedsim.data.tags import OUTSIDE
from fedsim.data.tasks import Task

LabelMap = Mapping[str, str | None]


def match_labels(
    found: Collection[str], wanted: Sequence[str], task: Task, given: LabelMap
) -> dict[str, str | None]:
    """What each class or entity type of the data becomes. None: one that is not trained on."""
    known, of_entities = list(wanted), task.learns_from == "entities"
    if of_entities:
        known = [tag[2:] for tag in wanted if tag.startswith("B-") and f"I-{tag[2:]}" in wanted]
        if not known or OUTSIDE not in wanted:
            raise InputError(
                f"The model's labels ({listed(list(wanted))}) are not IOB2 tags such as O, B-PER and I-PER. "
                "Name them in their order under `labels`, or set `head: new`."
            )
    for source, target in given.items():
        if target is not None and target not in known:
            raise InputError(
                f"label_map turns {excerpt(source)} into {target!r}, which the model lacks."
                f" {suggest(str(target), known)}"
            )
    spellings = {label.casefold(): label for label in known} | {label: label for label in known}
    if not of_entities:
        spellings = {str(index): label for index, label in enumerate(known)} | spellings
    guessed = {label: spellings.get(label) or spellings.get(label.casefold()) for label in found}
    if unmatched := sorted(label for label in found if not guessed[label] and label not in given):
        untrained = " Map an entity type to null to score it without training on it." if of_entities else ""
        raise InputError(
            f"The data has labels that the model lacks: {listed(unmatched)}. The model has {listed(known)}."
            f" Match them as in `label_map: {{{unmatched[0]}: {known[0]}}}`, or set `head: new` to train a"
            f" new head.{untrained}"
        )
    return {**guessed, **given}


def relabel(record: Record, task: Task, names: LabelMap) -> Record:
    if task.learns_from == "label":
        return replace(record, label=names.get(record.label or "", record.label), labels=())
    if task.learns_from == "labels":
        return record.with_labels(filter(None, (names.get(label, label) for label in record.all_labels)))
    renamed = [(entity, names.get(entity.type, entity.type)) for entity in record.entities]
    return replace(
        record,
        entities=tuple(entity._replace(type=name) for entity, name in renamed if name),
        sensitive=(*record.sensitive, *(entity for entity, name in renamed if not name)),
    )
