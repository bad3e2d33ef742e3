"""confirm on real captures of the tiny BERT."""

import math
import random
from dataclasses import replace

import pytest
import torch

from attacks.confirm import Confirm
from attacks.confirm.gradients import batches, factors, squared_norms
from benchmarks.confirm import separation
from fedsim import AttackContext, Candidate, NotApplicable
from fedsim.data.encoding import encode
from fedsim.data.records import Entity, Record
from fedsim.models.hub import load_tokenizer
from tests.helpers import LABELS, TINY, capture, observe

FROZEN = {"name": "freeze_embeddings"}
EPOCH = {"upload": "weights", "optimizer": "adamw", "lr": 1e-4, "batch_size": 4, "steps": 6, "dropout": 0}
WORDS = sorted(word for word in load_tokenizer(TINY).get_vocab() if word.isascii() and word.isalpha())


def made_up(count, seed, words=WORDS):
    rng, records = random.Random(seed), []
    for _ in range(count):
        text = " ".join(rng.sample(words, rng.randint(6, 12)))
        name = Entity(0, text.index(" "), "name")
        records.append(Record(text, rng.choice(LABELS["classification"]), (name,)))
    return records


MEMBERS, OTHERS, REFERENCE = made_up(24, 0), made_up(24, 1), made_up(40, 2)


def candidates(records, task="classification"):
    encoded = encode(records, load_tokenizer(TINY), task=task, labels=LABELS[task], max_length=64)
    return [Candidate(each.ids, each.labels) for each in encoded]


def on_trial(observation, records=MEMBERS + OTHERS, reference=REFERENCE):
    observation.candidates = candidates(records, observation.task)
    observation.reference = candidates(reference, observation.task)
    return observation


def confirm(observation, **context):
    return Confirm().reconstruct(observation, AttackContext(**context))


def auc(scores, members=24):
    assert all(map(math.isfinite, scores))
    return separation(scores, members)[0]


@pytest.fixture(scope="module")
def epoch(tmp_path_factory):
    return capture(tmp_path_factory.mktemp("epoch"), MEMBERS, defenses=[FROZEN], **EPOCH)


def test_it_confirms_the_records_of_an_epoch_better_than_its_baselines(epoch):
    found = confirm(on_trial(observe(epoch)))
    assert auc(found.scores) > 0.95
    assert 0.5 < auc(found.baselines["cosine"]) < auc(found.scores)
    assert 0.5 < auc(found.baselines["loss_drop"]) < auc(found.scores)


def test_a_token_outside_the_update_rules_a_record_out(tmp_path):
    near_copies = [replace(each, text=f"{each.text} zebra") for each in MEMBERS]
    found = confirm(on_trial(observe(capture(tmp_path, MEMBERS, **EPOCH)), MEMBERS + near_copies))
    assert auc(found.scores) == 1


def test_it_needs_candidates(epoch):
    with pytest.raises(NotApplicable, match="no candidates"):
        confirm(observe(epoch))


def test_the_factors_multiply_to_each_records_gradient(epoch):
    model, name = observe(epoch).model(), "bert.encoder.layer.0.output.dense"
    layer = model.get_submodule(name)
    ((_, batch),) = batches(candidates(MEMBERS[:3]), model)
    inputs, slopes = factors(model, batch, {name: layer})[name]
    for index in range(3):
        (plain,) = torch.autograd.grad(batch[index : index + 1].loss(model), layer.weight)
        torch.testing.assert_close(slopes[index].T @ inputs[index], plain)
        torch.testing.assert_close(squared_norms(inputs, slopes)[index], plain.square().sum())
