"""Each defense's defining property, on the reply as the server received it."""

import pytest
import torch
from opacus.accountants import RDPAccountant
from safetensors.torch import load_file

from tests.experiments.plain import flat, plain_gradient, true_batches
from tests.experiments.running import observations, results, run
from tests.helpers import RECORDS, write_records

SPY = """
import json
from pathlib import Path
from safetensors.torch import save_file

def spy(message, context, call_next):
    reply = call_next(message, context)
    if message.content["config"]["server-round"] == 1:
        save_file(reply.content["arrays"].to_torch_state_dict(), Path(__file__).with_name("left.safetensors"))
        rest = {key: dict(record) for key, record in reply.content.items() if key != "arrays"}
        Path(__file__).with_name("rest.json").write_text(json.dumps(rest))
    return reply
"""
STACKS = {
    "none": [],
    "random": [{"name": "prune", "ratio": 0.9}],
    "magnitude": [{"name": "prune", "ratio": 0.99, "method": "magnitude"}],
    "gaussian": [{"name": "noise", "sigma": 0.01}],
    "laplace": [{"name": "noise", "sigma": 0.01, "distribution": "laplace"}],
    "clip": [{"name": "clip", "max_norm": 0.1}],
    "three_bits": [{"name": "quantize", "bits": 3}],
    "sign": [{"name": "quantize", "bits": 1}],
    "dropout": [{"name": "dropout", "rate": 0.5}],
    "steps": [{"name": "local_steps", "steps": 3}],
    "dp": [{"name": "dp_sgd", "noise_multiplier": 2, "max_grad_norm": 0.5}],
    "stacked": ["dp_sgd", "noise", {"name": "prune", "ratio": 0.5}, "spy.py:spy"],
}


@pytest.fixture(scope="module")
def defended(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defended")
    (folder / "spy.py").write_text(SPY)
    one = write_records(folder / "one.jsonl", RECORDS[:1])
    clients = {
        name: {"path": one if name == "dropout" else "builtin:medical", "defenses": stack}
        for name, stack in STACKS.items()
    }
    return run(
        folder,
        clients=clients,
        rounds=2,
        split=[1, 0, 0],
        attacks=["token_set"],
        task="classification",
        server={"lr": 0},
    )


def received_and_true(folder, client):
    observation = observations(folder)[client]
    return flat(observation.reply()), flat(plain_gradient(folder, observation))


def test_without_a_defense_the_gradient_arrives(defended):
    torch.testing.assert_close(*received_and_true(defended, "none"), atol=1e-6, rtol=1e-3)


def test_random_pruning_keeps_a_tenth_unchanged(defended):
    received, true = received_and_true(defended, "random")
    assert received.count_nonzero() / true.count_nonzero() == pytest.approx(0.1, abs=0.005)
    torch.testing.assert_close(received, true * (received != 0), atol=1e-6, rtol=1e-3)


def test_magnitude_pruning_keeps_the_largest(defended):
    received, true = received_and_true(defended, "magnitude")
    assert received.count_nonzero() / len(received) == pytest.approx(0.01, rel=0.01)
    assert true[received == 0].abs().max() <= true[received != 0].abs().min() + 1e-6


@pytest.mark.parametrize(
    ("client", "mean_size"), [("gaussian", (2 / torch.pi) ** 0.5), ("laplace", 0.5**0.5)]
)
def test_noise_has_its_deviation_and_shape(defended, client, mean_size):
    added = torch.sub(*received_and_true(defended, client))
    assert (added.std(), added.abs().mean()) == pytest.approx((0.01, 0.01 * mean_size), rel=0.01)


def test_clipping_keeps_the_direction(defended):
    received, true = received_and_true(defended, "clip")
    assert true.norm() > 0.1
    torch.testing.assert_close(received, 0.1 * true / true.norm(), atol=1e-6, rtol=1e-3)


def test_quantisation_rounds_to_its_levels(defended):
    observation = observations(defended)["three_bits"]
    true = plain_gradient(defended, observation)
    for name, tensor in observation.reply().items():
        assert len(tensor.unique()) <= 7
        assert (tensor - true[name]).abs().max() <= true[name].abs().max() / 6 + 1e-6


def test_one_bit_keeps_the_signs(defended):
    received, true = received_and_true(defended, "sign")
    assert torch.equal(received.sign()[true.abs() > 1e-6], true.sign()[true.abs() > 1e-6])
    assert all(len(tensor.unique()) <= 3 for tensor in observations(defended)["sign"].reply().values())


def test_dropout_zeroes_its_share_of_the_heads_inputs(defended):
    head = observations(defended)["dropout"].reply()["classifier.weight"]
    assert (head == 0).float().mean() == pytest.approx(0.5, abs=0.15)


def test_local_steps_put_several_batches_into_one_reply(defended):
    observation = observations(defended)["steps"]
    batches = true_batches(defended, observation)
    rows = observation.reply()["bert.embeddings.word_embeddings.weight"].any(1).nonzero().flatten().tolist()
    assert [len(batch) for batch in batches] == [2, 2, 2]
    assert set(rows) == {token for batch in batches for record in batch for token in record.ids}


def test_dp_sgd_adds_its_noise_and_alone_reports_an_epsilon(defended):
    assert flat(observations(defended)["dp"].reply()).std() == pytest.approx(2 * 0.5 / 2, rel=0.01)
    spent = {
        client["name"]: client["privacy"] for client in results(defended)["clients"] if client["privacy"]
    }
    accountant = RDPAccountant()
    accountant.history = [(2, 2 / 387, 2)]
    assert spent.keys() == {"dp", "stacked"}
    assert spent["dp"]["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5))


def test_a_capture_is_what_left_the_last_mod(defended):
    reply = observations(defended)["stacked"].reply()
    torch.testing.assert_close(reply, load_file(defended.parent / "left.safetensors"), rtol=0, atol=0)
    assert (flat(reply) == 0).double().mean() == pytest.approx(0.5, abs=0.01)


def test_only_the_nominal_batch_size_rides_along(defended):
    assert (defended.parent / "rest.json").read_text() == '{"metrics": {"num-examples": 2}}'


def test_each_reply_states_its_defenses_and_bytes(defended):
    found = results(defended)
    replies = found["rounds"][1]["replies"]
    assert replies["stacked"]["defenses"] == ["dp_sgd", "noise", "prune", "spy"]
    assert replies["none"]["bytes_sent"] == pytest.approx(
        4 * len(flat(observations(defended)["none"].reply())), rel=0.01
    )
    assert [row["client"] for row in found["attacks"] if not row["adaptive"]] == ["stacked"]
    assert found["utility"]["value"] is None
