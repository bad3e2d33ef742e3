"""Secure aggregation, through Flower's own workflow and mod."""

import itertools

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common import bytes_to_ndarray
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key

from experiments.fedattack.roster import Roster
from fedsim import RunError
from fedsim.flower.masking import as_flower_sent_it
from fedsim.store.plans import ServerPlan
from tests.experiments.plain import flat
from tests.experiments.running import observations
from tests.grid import InProcessGrid, run_job, set_up
from tests.helpers import RECORDS, final_weights, write_records

CLIENTS = {"a": "builtin:medical", "b": "builtin:legal", "c": "builtin:resume"}
JOB = {"clients": CLIENTS, "batch_size": 1, "split": [1, 0, 0], "server": {"optimizer": "sgd", "lr": 0.1}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, received = tmp_path_factory.mktemp("secure"), []

    class Wiretap(InProcessGrid):
        def deliver(self, message):
            reply = super().deliver(message)
            assert not any(Key.MASKED_PARAMETERS in each for each in reply.content.config_records.values())
            received.append(as_flower_sent_it(reply))
            return reply

    run_job(folder / "plain", **JOB)
    found = run_job(folder / "secure", Wiretap, **JOB, defenses=["secure_aggregation"], attacks=["untangle"])
    return folder, received, found


def test_no_update_can_be_read_from_anything_that_the_server_received(runs):
    folder, received, _ = runs
    updates = [flat(each.reply()).numpy() for each in observations(folder / "plain").values()]
    masked, other_bytes = [], 0
    for reply in received:
        assert not any(reply.content.array_records.values())
        for record in reply.content.config_records.values():
            other_bytes += sum(len(str(record[key])) for key in record if key != Key.MASKED_PARAMETERS)
        if vectors := reply.content.config_records.get(RECORD_KEY_CONFIGS, {}).get(Key.MASKED_PARAMETERS):
            masked.append(
                np.concatenate([bytes_to_ndarray(each).ravel() for each in vectors[1:]], dtype=np.int64)
            )
    # Keys and shares: far too little to hold an update.
    assert other_bytes < len(updates[0]) / 50
    assert len(masked) == 3
    differences = [(first - second) % 2**32 for first, second in itertools.combinations(masked, 2)]
    for vector in masked + differences:
        counts = np.bincount(vector >> 26, minlength=64)
        assert np.abs(counts / counts.mean() - 1).max() < 0.03
        assert max(abs(np.corrcoef(vector, update)[0, 1]) for update in updates) < 0.005
    assert list(observations(folder / "secure")) == ["a+b+c"]


def test_even_with_the_unmasking_shares_one_update_stays_hidden(runs):
    from flwr.common.secure_aggregation.crypto.shamir import combine_shares
    from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen

    stages = [
        (each.metadata.src_node_id, each.content.config_records.get(RECORD_KEY_CONFIGS, {}))
        for each in runs[1]
    ]
    sent = {
        node: list(map(bytes_to_ndarray, said[Key.MASKED_PARAMETERS]))
        for node, said in stages
        if Key.MASKED_PARAMETERS in said
    }
    shares = [
        dict(zip(said[Key.NODE_ID_LIST], said[Key.SHARE_LIST], strict=True))
        for _, said in stages
        if Key.SHARE_LIST in said
    ]
    bare = []
    for node, vectors in sent.items():
        own = pseudo_rand_gen(
            combine_shares([each[node] for each in shares]), 2**32, [each.shape for each in vectors]
        )
        bare.append((vectors[1] - own[1]) % 2**32)
    # Most of the word table's gradient is zero, which shows as one value over and over: only in the sum.
    commonest = [
        np.unique(vector, return_counts=True)[1].max() / vector.size for vector in (*bare, sum(bare) % 2**32)
    ]
    assert max(commonest[:3]) < 1e-5
    assert commonest[3] > 0.99


def test_the_aggregate_is_the_mean_and_trains_the_same_model(runs):
    folder, _, found = runs
    mean = sum(flat(each.reply()) for each in observations(folder / "plain").values()) / 3
    error = float((flat(observations(folder / "secure")["a+b+c"].reply()) - mean).norm() / mean.norm())
    assert error < 1e-4
    assert found["rounds"][0]["rounding_error"] == pytest.approx(error, rel=0.5)
    torch.testing.assert_close(*(final_weights(folder / name) for name in ("plain", "secure")))


def test_the_aggregate_is_attacked_as_one_batch(runs):
    (row,) = runs[2]["attacks"]
    assert len(row["records"]) == 3
    assert row["adaptive"] is True
    assert row["control"]["leak"] == "text"
    assert row["rougeL"] > 80
    assert [each["verdict"] for each in runs[2]["verdicts"]] == ["leaks"] * 3


def test_weights_uneven_batches_and_more_clients_than_shares(tmp_path):
    clients = {
        "a": {"path": "builtin:medical", "partition": 4},
        "b": write_records(tmp_path / "b.jsonl", RECORDS[:1]),
    }
    job = {"clients": clients, "upload": "weights", "split": [1, 0, 0], "task": "classification"}
    plain = run_job(tmp_path / "plain", **job, defenses=["freeze_embeddings"])
    run_job(
        tmp_path / "secure",
        **job,
        defenses=["freeze_embeddings", {"name": "secure_aggregation", "shares": 3}],
    )
    sizes = {client["name"]: client["records"]["train"] for client in plain["clients"]}
    seen = observations(tmp_path / "plain")
    mean = sum(size * flat(seen[name].update()) for name, size in sizes.items()) / sum(sizes.values())
    (aggregate,) = observations(tmp_path / "secure").values()
    assert aggregate.records == 9
    assert (flat(aggregate.update()) - mean).norm() / mean.norm() < 0.01


def test_the_attacker_knows_that_noise_averages_out(tmp_path):
    run_job(
        tmp_path / "run",
        **JOB,
        defenses=["freeze_embeddings", {"name": "noise", "sigma": 1}, "secure_aggregation"],
    )
    view = observations(tmp_path / "run")["a+b+c"].view()
    assert list(view.noise.values()) == pytest.approx(
        [float(flat(view.update).std())] * len(view.noise), rel=0.02
    )


def test_an_entry_is_never_cut_off_in_silence(tmp_path):
    with pytest.raises(RunError, match="Raise secure_aggregation's clipping_range"):
        run_job(tmp_path / "run", defenses=["lora", {"name": "secure_aggregation", "clipping_range": 1e-4}])


def test_the_server_cannot_ask_for_the_bare_update(tmp_path, monkeypatch):
    folder, grid = set_up(tmp_path, monkeypatch, defenses=["secure_aggregation"])
    Roster(grid, ServerPlan.load(folder.server_plan), folder)
    reply = grid.deliver(Message(RecordDict({"config": ConfigRecord({"server-round": 1})}), 2, "train"))
    assert "without secure aggregation" in reply.error.reason
