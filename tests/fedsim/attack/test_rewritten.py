"""Auditing a client whose defenses rewrite its records."""

import json
import random

import pytest

from fedsim import Entity, Record
from fedsim.attack.candidates import add_sources, draw_grant
from fedsim.attack.imitation import Imitator
from fedsim.attack.local_run import LocalRun
from fedsim.display.verdicts import verdict_lines
from fedsim.store.folder import RunFolder
from fedsim.store.results import Results
from fedsim.store.truth import Truth
from fedsim.training.settings import Training
from tests.grid import run_job
from tests.helpers import attack, capture, entries, model_plan, observe, write_records

NAMES = ["anna", "tom", "maria", "omar", "lena", "hugo", "peter", "sarah", "david", "laura"]
WORDS = ["pain", "fever", "cough", "rash", "knee", "heart", "lung", "tired", "dizzy", "pale", "weak", "sore"]
WORDS += ["cold", "numb", "calm", "stiff", "thin"]
PLUG_INS = """
import codecs
from dataclasses import replace
import torch
from defenses.scrub import Scrub
from fedsim import Defense

class Misses(Scrub):
    def detect(self, record):
        return [span for span in record.marked if record.text[span.start : span.end] != "Lisbon"]

class Knows(Defense):
    def imitate_rewrite(self, record, generator):
        return self.rewrite(record, generator)

    def read_back(self, text):
        return text

class Blank(Knows):
    def rewrite(self, record, generator):
        return replace(record, text="the patient", entities=())

class Shift(Knows):
    _step: int = 100

    def prepare_rewrite(self, model, generator):
        self._tokenizer = model.tokenizer()
        vocabulary = self._tokenizer.get_vocab()
        self._words = sorted(each for each in vocabulary if each.isascii() and each.isalpha())

    def shifted(self, text, step):
        return " ".join(
            self._words[(self._words.index(each) + step) % len(self._words)] if each in self._words else each
            for each in text.lower().split()
        )

    def rewrite(self, record, generator):
        return replace(record, text=self.shifted(record.text, self._step), entities=())

    def read_back(self, text):
        return self.shifted(text, -self._step)

class Keyed(Shift):
    def prepare_rewrite(self, model, generator):
        super().prepare_rewrite(model, generator)
        self._step = int(torch.randint(1, 10_000, (), generator=generator))
"""


@pytest.fixture
def plug_in(tmp_path):
    (tmp_path / "mine.py").write_text(PLUG_INS)
    return f"{tmp_path}/mine.py:{{}}".format


def notes(count):
    rng = random.Random(0)
    texts = [
        f"{rng.choice(NAMES).title()} has {' '.join(rng.sample(WORDS, 5))} in Lisbon" for _ in range(count)
    ]
    return [
        Record(
            text,
            rng.choice(["legal", "medical"]),
            (Entity(0, text.index(" "), "name"), Entity(len(text) - 6, len(text), "city")),
        )
        for text in texts
    ]


def audit(path, defense, count=40, **settings):
    job = {"task": "classification", "split": [1, 1, 0], "observers": ["server"], **settings}
    path.mkdir(exist_ok=True)
    clients = {"a": write_records(path / "a.jsonl", notes(count))}
    return run_job(path / "run", clients=clients, defenses=[defense], **job)


@pytest.mark.parametrize("task", ["classification", "mlm"])
def test_no_marked_value_is_in_what_the_client_sends(tmp_path, task):
    """Whatever the values are, the reply is the same to the bit."""
    replies = []
    for name, city in (("Anna", "Lisbon"), ("Maximilian Quill", "Rio")):
        text = f"{name} of {city} has gout, says {name.lower()}"
        record = Record(
            text,
            "legal",
            (Entity(0, len(name), "name"),),
            (Entity(len(name) + 4, text.index(" has"), "city"),),
        )
        replies.append(observe(capture(tmp_path / name, [record], task, ["scrub"])).reply())
    assert all(tensor.equal(replies[1][name]) for name, tensor in replies[0].items())


def test_a_value_that_the_detector_misses_is_named_as_read(tmp_path, plug_in):
    found = audit(tmp_path, plug_in("Misses"), attacks=["token_set", "untangle"])
    (verdict,), (_, text), folder = found["verdicts"], found["attacks"], RunFolder(tmp_path / "run")
    names = {record.text.split()[0] for record in Truth.load(folder.truth("a", 1)).records}
    assert verdict["rewriting"]["identifiers"] == {
        **{"marked": len(names) + 1, "missed": 1, "missed_in_part": 0},
        **{"read": {"exposed": 1, "of": 1}, "read_as_words": 0, "read_back": 0},
        "values_read": [{"type": "city", "value": "Lisbon", "read": "Lisbon", "in_its_record": True}],
    }
    assert (verdict["verdict"], text["adaptive"], text["rewritten"]["scores"]["exact"]) == (
        "leaks",
        True,
        100,
    )
    # Eight of each record's nine words are left, and the control has all of them.
    assert (text["rougeL"], text["nerr_by_type"]) == (88.8889, {"city": 100, "name": 0})
    assert (text["control"]["rougeL"], text["control"]["nerr"]) == (100, 100)
    assert all(each["rewritten"].startswith("[ name ] has") for each in text["records"])
    results = Results.load(folder.results)
    assert '<bdi>Lisbon</bdi></td><td class="tight">read in its record' in folder.report.read_text()
    assert "Read: Lisbon" in "".join(verdict_lines(results, folder, may_show_text=True))
    redacted = json.dumps(results.without_private_text().as_data())
    assert '"missed": 1' in redacted
    assert "lisbon" not in (redacted + "".join(verdict_lines(results, folder))).lower()


def test_a_reversible_cipher_leaks_with_its_text_read(tmp_path, plug_in):
    found = audit(tmp_path, plug_in("Shift"), attacks=["token_set", "untangle", "confirm"], control=False)
    (verdict,), (words, text, test) = found["verdicts"], found["attacks"]
    assert (verdict["verdict"], verdict["leak"], verdict["rewriting"]["identifiers"]["missed"]) == (
        "leaks",
        "text",
        0,
    )
    assert (text["exact"], text["nerr"], words["token_recovery"], test["membership"]["auc"]) == (
        100,
        100,
        100,
        1,
    )
    assert (
        verdict["rewriting"]["identifiers"]["read_back"] == verdict["rewriting"]["identifiers"]["marked"] > 1
    )
    assert all(each["recovered"] == each["truth"] != each["rewritten"] for each in text["records"])


def test_a_rewriting_that_leaves_nothing_to_recognise_is_cleared(tmp_path, plug_in):
    found = audit(tmp_path, plug_in("Blank"), count=160, batch_size=80, attacks=["token_set", "confirm"])
    assert found["verdicts"][0]["verdict"] == "no leak found"


@pytest.mark.parametrize(
    ("name", "ratio", "is_weak"),
    [("Keyed", 0, True), ("Shift", 0, False), ("", 0.5, True), ("", 0.9999, False)],
)
def test_a_failure_does_not_count_where_a_secret_or_chance_only_disguises_the_records(
    tmp_path, plug_in, name, ratio, is_weak
):
    records = [Record(" ".join(random.Random(seed).sample(WORDS + NAMES, 6)), "legal") for seed in range(24)]
    run = LocalRun(
        tmp_path,
        model_plan(),
        entries([plug_in(name) if name else {"name": "replace_tokens", "ratio": ratio}]),
    )
    run.capture("a", records[:12], Training(batch_size=12), records[12:])
    assert bool(attack(run.folder, "confirm")["weaknesses"]) == is_weak


def test_a_scrubbed_record_is_confirmed_by_all_observers_and_its_name_is_not_picked(tmp_path):
    job = {"attacks": ["confirm"], "rounds": 2, "observers": ["server", "released"], "server": {"lr": 1e-3}}
    found = audit(tmp_path, "scrub", count=120, batch_size=30, **job)
    lineup = found["verdicts"][0]["rewriting"]["lineup"]
    assert all(row["membership"]["auc"] > 0.8 and row["adaptive"] for row in found["attacks"])
    assert found["verdicts"][0]["observers"]["released"]["verdict"] == "leaks"
    assert (lineup["verdict"], lineup["control"]["verdict"]) == ("inconclusive", "leaks")


def test_the_attack_gets_neither_the_originals_nor_the_clients_made_up_values(tmp_path):
    records, defenses = notes(60), entries([{"name": "scrub", "method": "surrogate"}])
    run = LocalRun(tmp_path, model_plan(), defenses)
    run.capture("a", records[:30], Training(batch_size=30), records[30:])
    truth, observation = Truth.load(run.folder.truth("a", 1)), observe(run.folder)
    grant = draw_grant([[truth]], 64, per_token=False)
    add_sources(grant, [truth], observation.tokenizer, 64)
    assert not any(each.id or each.person for each in grant.sources.values())
    given = {tuple(each.ids) for each in Imitator(observation, 0).imitated(grant).candidates}
    assert len(given) == len(grant.candidates)
    assert given.isdisjoint(tuple(form.ids) for each in truth.records for form in (each, each.rewritten))
    assert Imitator(observe(run.folder, adaptive=False), 0).imitated(grant) == grant


def test_candidates_from_a_file_are_imitated_too(tmp_path, plug_in):
    folder = capture(tmp_path / "run", notes(2), defenses=[plug_in("Shift")])
    attack(folder, "confirm", candidates=write_records(tmp_path / "file.jsonl", notes(12)))
    scores = json.loads((folder.reconstructions / "confirm/a-r1.json").read_text())["scores"]
    assert min(scores[:2]) > max(scores[2:])
