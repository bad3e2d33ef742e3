"""Candidates from a file, whose labels are the model's, are named otherwise, or are missing."""

import random
from dataclasses import replace

import pytest

from attacks.confirm import trial
from fedsim import Training
from fedsim.attack.candidate_files import read_candidates
from fedsim.attack.local_run import LocalRun
from fedsim.data.encoding import encode
from fedsim.data.records import Entity, Record
from fedsim.defense.agreed import AgreedModel
from fedsim.store.folder import RunFolder
from tests.attacks.test_confirm import EPOCH, MEMBERS, OTHERS, auc, confirm
from tests.grid import run_job
from tests.helpers import TINY, entries, observe, write_records

TEXTS = [each.text for each in MEMBERS + OTHERS]
NAMES = ["pos", "neg", "mixed", "other"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def nameless(count):
    return [f"LABEL_{index}" for index in range(count)]


def classes(names):
    rng = random.Random(0)
    return [Record(text, rng.choice(names)) for text in TEXTS]


def several(names):
    rng = random.Random(0)
    return [Record(text).with_labels(rng.sample(names, rng.randint(1, 2))) for text in TEXTS]


def tagged(first, last):
    def entities(text):
        words = text.split()
        start, end = len(" ".join(words[:2])), len(text) - len(" ".join(words[-2:]))
        return Entity(0, start, first), Entity(end, len(text), last)

    return [Record(text, None, entities(text)) for text in TEXTS]


def on_trial(folder, task, head, trained, listed, shown=None):
    """Also returns the candidates' true labels. `shown` is what the server knows of the head's names."""
    plan = AgreedModel(name=TINY, task=task, language="en", labels=tuple(head))
    local_run = LocalRun(folder / "run", plan, entries(["lora"]))
    local_run.capture("a", trained[:24], Training(**{**EPOCH, "lr": 3e-4}))
    observation = observe(local_run.folder)
    observation._folder.plan = observation._folder.plan.model_copy(update={"labels": tuple(shown or head)})
    granted = read_candidates(write_records(folder / "mine.jsonl", listed), observation)
    observation = replace(observation, candidates=granted.candidates)
    true = encode(trained, observation.tokenizer, task=task, labels=head, max_length=64)
    return observation, [each.labels for each in true]


MATCHED = {
    "numbers": ("classification", nameless(2), classes(nameless(2)), classes(["0", "1"])),
    "another case": ("classification", NAMES, classes(NAMES), classes([each.upper() for each in NAMES])),
    "several numbers": ("multilabel", NAMES, several(NAMES), several(["0", "1", "2", "3"])),
    "types in another case": ("ner", TAGS, tagged("PER", "LOC"), tagged("per", "loc")),
}
INFERRED = {
    "two names": ("classification", nameless(2), classes(nameless(2)), classes(["neg", "pos"])),
    "two names, out of order": ("classification", nameless(2), classes(nameless(2)), classes(["pos", "neg"])),
    "counted from one": ("classification", nameless(2), classes(nameless(2)), classes(["1", "2"])),
    "four names": ("classification", nameless(4), classes(nameless(4)), classes(NAMES)),
    "names that were merged": ("classification", nameless(2), classes(nameless(2) * 2), classes(NAMES)),
    "several names": ("multilabel", nameless(4), several(nameless(4)), several(NAMES)),
    "nameless tags": ("ner", TAGS, tagged("PER", "LOC"), tagged("PER", "LOC"), nameless(5)),
    "other types": ("ner", TAGS, tagged("PER", "LOC"), tagged("who", "where")),
}


@pytest.mark.parametrize("case", MATCHED.values(), ids=MATCHED)
def test_labels_are_matched_as_in_a_run(tmp_path, case):
    observation, true = on_trial(tmp_path, *case)
    assert [each.labels for each in observation.candidates] == true


def test_a_record_without_a_label_costs_no_other_its_own(tmp_path):
    first, *rest = records = classes(NAMES)
    observation, true = on_trial(tmp_path, "classification", NAMES, records, [Record(first.text), *rest])
    assert [each.labels for each in observation.candidates] == [None, *true[1:]]


@pytest.mark.parametrize("case", INFERRED.values(), ids=INFERRED)
def test_the_update_tells_which_name_is_which_class(tmp_path, monkeypatch, case):
    used, scores = [], trial._scores
    monkeypatch.setattr(trial, "_scores", lambda *given: used.extend(given[1]) or scores(*given))
    observation, true = on_trial(tmp_path, *case)
    confirm(observation)
    assert [each.labels for each in used] == true


@pytest.mark.parametrize("count", [2, 4])
def test_missing_labels_cost_little(tmp_path, count):
    records = classes(NAMES[:count])
    observation, _ = on_trial(tmp_path, "classification", NAMES[:count], records, records)
    known = auc(confirm(observation).scores)
    observation = replace(
        observation, candidates=[replace(each, labels=None) for each in observation.candidates]
    )
    assert auc(confirm(observation).scores) > known - 0.07


def test_a_files_labels_go_through_the_runs_label_map(tmp_path):
    mapping = {"0": "high", "1": "low", "unsure": None}
    records = [Record(text, label) for text, label in zip(TEXTS, ["0", "1", "unsure", "0"], strict=False)]
    file = write_records(tmp_path / "mine.jsonl", records)
    settings = {"task": "classification", "labels": ["low", "high"], "label_map": mapping}
    run_job(tmp_path / "run", clients={"a": file}, split=[1, 0, 0], **settings)
    granted = read_candidates(file, observe(RunFolder(tmp_path / "run")))
    assert [each.labels for each in granted.candidates] == [[1], [0], None, [1]]
