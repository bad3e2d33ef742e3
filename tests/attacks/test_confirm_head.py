"""confirm against private_head, from each observer's side and on a saved model."""

import random
import re
from dataclasses import replace

import pytest
import torch

from attacks.confirm import Confirm
from attacks.confirm.head import coefficients
from defenses.private_head import features
from fedsim import AttackContext, Entity, InputError
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.observer import Server
from fedsim.attack.released import Released
from fedsim.attack.whole_training import ServerSums
from tests.attacks.test_confirm import auc, candidates, made_up
from tests.fedsim.models.untrained import untrained
from tests.fedsim.workflow.test_audit_model import audit
from tests.grid import serve
from tests.helpers import write_records


def with_a_random_entity(records):
    """No rule tells which word it is, so the head can only learn it by heart."""
    rng = random.Random(0)
    words = [rng.choice(list(re.finditer(r"\S+", each.text))) for each in records]
    return [
        replace(each, entities=(Entity(*word.span(), "name"),))
        for each, word in zip(records, words, strict=True)
    ]


MEMBERS, OTHERS, REFERENCE = (with_a_random_entity(made_up(24, seed)) for seed in range(3))


@pytest.fixture
def train(tmp_path, monkeypatch):
    def train(task, **job):
        monkeypatch.setattr(features, "_PUBLIC_RECORDS", 16)
        clients = {"a": write_records(tmp_path / "a.jsonl", MEMBERS)}
        head = {"name": "private_head", "noise_multiplier": 0.3, "steps": 8}
        labels = {"labels": ["O", "B-disease", "I-disease", "B-name", "I-name"]} if task == "ner" else {}
        job |= {"split": [1, 0, 0], "max_length": 64, "rounds": 4, "gradient_canaries": False, **labels}
        return serve(tmp_path, monkeypatch, clients=clients, task=task, defenses=[head], **job)

    return train


@pytest.mark.parametrize(("task", "upload"), [("classification", "gradients"), ("ner", "weights")])
def test_every_observer_finds_the_members_under_little_noise(train, task, upload):
    folder = train(task, upload=upload)
    granted = {"candidates": candidates(MEMBERS + OTHERS, task), "reference": candidates(REFERENCE, task)}
    for observer in (Server(), ServerSums(), Released()):
        seen = [
            replace(each, **granted)
            for each in CaptureFolder(folder.captures, observer=observer).observations()
        ]
        assert auc(Confirm().reconstruct_many(seen, AttackContext())[-1].scores) > 0.8, observer
    unlabelled = replace(seen[0], candidates=[replace(each, labels=None) for each in granted["candidates"]])
    assert torch.tensor(Confirm().reconstruct(unlabelled, AttackContext()).scores).std() > 0


@pytest.mark.parametrize("task", ["classification", "ner"])
def test_audit_model_tests_the_head_that_trained(train, task, tmp_path):
    model = str(train(task).model)
    with pytest.raises(InputError, match="not the base"):
        audit(tmp_path, model, MEMBERS, OTHERS, base=untrained(tmp_path, "bert", 128))
    (result,) = audit(tmp_path, model, MEMBERS, OTHERS + REFERENCE).attacks
    assert result.membership.auc > 0.8


def test_the_coefficients_are_those_of_a_plain_ridge_regression():
    generator = torch.Generator().manual_seed(0)
    gradients = torch.randn(30, 500, generator=generator).double() + 0.5
    members = (torch.arange(30) < 15).double()
    update = members @ gradients + 4 * torch.randn(500, generator=generator)
    mean, excess = coefficients(gradients @ gradients.T, gradients @ update, update @ update, 500)
    # The coefficients have a variance of a quarter, and the noise one of 16.
    plain = torch.linalg.solve(
        gradients @ gradients.T + 64 * torch.eye(30), gradients @ (update - mean * gradients.sum(0))
    )
    assert mean == pytest.approx(0.5, abs=0.05)
    assert torch.allclose(excess, plain, atol=0.05)
