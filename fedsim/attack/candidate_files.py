"""Candidates and reference text from a user's data files."""

from collections.abc import Sequence
from dataclasses import replace

from fedsim.attack.candidates import Grant
from fedsim.attack.observation import Candidate, Observation
from fedsim.base.errors import InputError
from fedsim.data.corpus import read_for
from fedsim.data.encoding import IGNORED, encode
from fedsim.data.notes import without_examples
from fedsim.data.records import Record
from fedsim.data.relabel import match_labels, relabel
from fedsim.data.source import DataSource
from fedsim.data.tags import tag_set
from fedsim.data.tasks import Task, find_task
from fedsim.data.tokenizing import tokenize
from fedsim.data.windows import as_windows
from fedsim.store.people import Ids


def read_candidates(source: str | DataSource, observation: Observation) -> Grant:
    """In the file's order, and truncated or cut into windows as the client's records were."""
    task = find_task(observation.task)
    corpus = read_for(task, DataSource.model_validate(source), observation.language)
    takes_pairs = observation.pairs or task.is_causal
    if not takes_pairs and any(len(each.parts) == 2 for each in corpus.records):
        raise corpus.notes.error(
            "it holds pairs of texts, and the captures are of single ones. Name one column as `text`, or give"
            " `audit` or `import` the key `pairs`."
        )
    if observation.long_text == "windows":
        place_of = dict(zip((record.id for record in corpus.records), corpus.places, strict=False))
        corpus.records = as_windows(corpus.records, observation.tokenizer, observation.training.max_length)
        corpus.places = [place_of[each.window_of or each.id] for each in corpus.records if place_of]
    grant = Grant(places=corpus.places, notes=list(map(without_examples, corpus.notes.warnings)))
    grant.candidates = _without_labels(corpus.records, observation)
    grant.sources = _sources(grant.candidates, corpus.records)
    mapped = [relabel(each, task, observation._folder.plan.label_map) for each in corpus.records]
    labelled = {place: each for place, each in enumerate(mapped) if label_names(each, task)}
    if not labelled:
        return grant
    if task.learns_from != "label":
        # Beside records that have some, no entity or no label is an answer too.
        labelled = dict(enumerate(mapped))
    records, classes = list(labelled.values()), observation.classes
    names = sorted({name for record in records for name in label_names(record, task)})
    try:
        matched = match_labels(names, classes, task, {})
    except InputError:
        found = _with_names(records, names, task, observation)
        grant.notes.append(
            f"The labels in {corpus.notes.name} are not all among the model's, so which is which has to be"
            " inferred from the update."
        )
    else:
        records = [relabel(each, task, matched) for each in records]
        found = _encoded(records, classes, observation)
        grant.sources |= _sources(found, records)
    for place, candidate in zip(labelled, found, strict=True):
        grant.candidates[place] = candidate
    return grant


def as_candidate(record: Record, like: Candidate, observation: Observation) -> Candidate:
    """With its labels as far as `like` has them."""
    task = observation.objective
    if like.labels:
        return _encoded([record], observation.classes, observation)[0]
    if like.label_names is not None:
        return _with_names([record], sorted(set(label_names(record, task))), task, observation)[0]
    return _without_labels([record], observation)[0]


def _sources(candidates: Sequence[Candidate], records: Sequence[Record]) -> dict[Ids, Record]:
    return {
        tuple(candidate.ids): replace(record, id="", person="")
        for candidate, record in zip(candidates, records, strict=True)
    }


def label_names(record: Record, task: Task) -> Sequence[str]:
    if task.learns_from == "entities":
        return [entity.type for entity in record.entities]
    if task.is_self_supervised or record.label is None:
        return []
    return record.all_labels if task.learns_from == "labels" else [record.label]


def _encoded(records: Sequence[Record], classes: Sequence[str], observation: Observation) -> list[Candidate]:
    length = observation.training.max_length
    encoded = encode(records, observation.tokenizer, task=observation.task, labels=classes, max_length=length)
    return [Candidate(each.ids, each.labels) for each in encoded]


def _with_names(
    records: Sequence[Record], names: list[str], task: Task, observation: Observation
) -> list[Candidate]:
    classes = tag_set(names) if task.per_token else names
    found = []
    for record, encoded_record in zip(records, _encoded(records, classes, observation), strict=True):
        tags = (None if label == IGNORED else classes[label] for label in encoded_record.labels or ())
        found.append(
            Candidate(
                encoded_record.ids, label_names=list(tags if task.per_token else label_names(record, task))
            )
        )
    return found


def _without_labels(records: Sequence[Record], observation: Observation) -> list[Candidate]:
    if observation.objective.is_causal:
        return _encoded(records, (), observation)
    whole = tokenize(records, observation.tokenizer)
    kept = (pieces.first(pieces.room(observation.training.max_length)) for pieces in whole)
    return [Candidate(pieces.all_ids) for pieces in kept]
