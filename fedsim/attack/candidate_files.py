"""Candidates and reference text from a user's data files."""

from fedsim.attack.candidates import Grant
from fedsim.attack.observation import Candidate, Observation
from fedsim.data.corpus import Corpus, read_corpus
from fedsim.data.encoding import encode
from fedsim.data.notes import without_examples
from fedsim.data.pieces import tokenize
from fedsim.data.source import DataSource
from fedsim.data.tasks import find_task


def read_candidates(source: str | DataSource, observation: Observation) -> Grant:
    """In the file's order, and cut to the length that the client cut its records to."""
    multilabel = find_task(observation.task).learns_from == "labels"
    corpus = read_corpus(DataSource.model_validate(source), observation.language, multilabel)
    grant = Grant(places=corpus.places, notes=list(map(without_examples, corpus.notes.warnings)))
    try:
        grant.candidates = _with_labels(corpus, observation) or _without_labels(corpus, observation)
    except KeyError:
        grant.candidates = _without_labels(corpus, observation)
        grant.notes.append(
            f"The labels in {corpus.notes.name} are not all among the model's, so they were left out."
            " That weakens the test."
        )
    return grant


def _with_labels(corpus: Corpus, observation: Observation) -> list[Candidate]:
    task = find_task(observation.task)
    field = "entities" if task.learns_from == "entities" else "label"
    if task.is_self_supervised or not any(getattr(record, field) for record in corpus.records):
        return []
    encoded = encode(
        corpus.records,
        observation.tokenizer,
        task=observation.task,
        labels=observation._folder.plan.labels,
        max_length=observation.training.max_length,
    )
    return [Candidate(each.ids, each.labels) for each in encoded]


def _without_labels(corpus: Corpus, observation: Observation) -> list[Candidate]:
    whole = tokenize(corpus.records, observation.tokenizer)
    kept = (pieces.first(pieces.room(observation.training.max_length)) for pieces in whole)
    return [Candidate(pieces.prefix + pieces.ids + pieces.suffix) for pieces in kept]
