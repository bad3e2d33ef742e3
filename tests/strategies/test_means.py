"""What each client weighs in the server's mean, and what the server adds to it."""

import os

import pytest
import torch

from fedsim.base.files import read_json
from tests.experiments.plain import flat
from tests.experiments.running import observations
from tests.grid import run_job
from tests.helpers import RECORDS, final_weights, write_records

CLIPPING = "flwr.clientapp.mod:fixedclipping_mod"


@pytest.fixture
def train(tmp_path):
    """One round of clients with one record and with three. Returns its captures and the server's step."""
    clients = {
        name: write_records(tmp_path / f"{name}.jsonl", records)
        for name, records in (("a", RECORDS[:1]), ("b", RECORDS[1:]))
    }

    def train(name, defenses=(), **settings):
        job = {"upload": "weights", "batch_size": 1, "split": [1, 0, 0], "training": {"lr": 1.0}}
        run_job(tmp_path / name, clients=clients, defenses=["lora", *defenses], **job, **settings)
        seen = observations(tmp_path / name)
        final = final_weights(tmp_path / name)
        return seen, {key: final[key] - sent for key, sent in next(iter(seen.values())).weights().items()}

    return train


def test_fedavg_weighs_clients_by_their_records_with_masks_or_without(train):
    seen, step = train("plain")
    expected = (flat(seen["a"].update()) + 3 * flat(seen["b"].update())) / 4
    torch.testing.assert_close(flat(step), expected, atol=1e-6, rtol=0)
    seen, step = train("masked", ["secure_aggregation"])
    torch.testing.assert_close(flat(step), expected, atol=1e-6, rtol=0)
    assert seen["a+b"]._capture.shares == [0.25, 0.75]


def test_central_dp_weighs_all_alike_with_masks_or_without(train):
    server = {"central_dp": {"clipping_norm": 0.1}}
    seen, step = train("plain", [CLIPPING], server=server)
    expected = (flat(seen["a"].update()) + flat(seen["b"].update())) / 2
    torch.testing.assert_close(flat(step), expected, atol=1e-6, rtol=0)
    _, step = train("masked", [CLIPPING, "secure_aggregation"], server=server)
    torch.testing.assert_close(flat(step), expected, atol=1e-6, rtol=0)


def test_central_noise_follows_the_private_seed_and_not_the_public_one(train):
    server = {"central_dp": {"clipping_norm": 1e-3, "noise_multiplier": 2000}}
    steps = [
        flat(train(str(index), [CLIPPING], server=server, private_seed=seed)[1])
        for index, seed in enumerate((1, 1, "random", "random"))
    ]
    assert steps[0].std() == pytest.approx(1, rel=0.05)
    assert torch.equal(steps[0], steps[1])
    assert (steps[2] - steps[3]).std() == pytest.approx(2**0.5, rel=0.05)


def test_a_server_optimiser_gets_the_noisy_mean_and_returns_float32(train):
    server = {"strategy": "fedadam", "lr": 1e-3, "central_dp": {"clipping_norm": 1, "noise_multiplier": 2}}
    _, tensors = train("run", [CLIPPING], server=server)
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32}
    step = flat(tensors)
    # Adam's first step is about its rate in every entry. Noise after it would be 1,000 times as large.
    assert step.abs().median() == pytest.approx(step.abs().max().item(), rel=0.05)
    assert step.abs().max() < 1e-3


def test_a_round_is_on_the_disk_before_it_counts_as_finished(train, tmp_path, monkeypatch):
    synced, progress, at_finish = set(), tmp_path / "run/state/progress.json", []

    def fsync(handle):
        if progress.exists() and read_json(progress)["rounds"] and not at_finish:
            at_finish.append(set(synced))
        synced.add(os.fstat(handle).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    train("run", ["dp_sgd"])
    needed = [*tmp_path.glob("run/captures/**/*"), *tmp_path.glob("run/state/memory/*.json")]
    assert [file for file in needed if file.stat().st_ino not in at_finish[0]] == []
