"""Flower's own strategies and mods, and the four tunings, through the real apps on an in-process grid."""

import pytest
import torch

from experiments.fedattack.roster import Roster
from experiments.fedattack.server import make_strategy
from fedsim.config.schema import ServerSettings
from fedsim.defense.agreed import AgreedModel
from fedsim.flower.arrays import to_record, views
from fedsim.models import trained_tensors
from fedsim.store.captures import CaptureWriter
from fedsim.store.plans import ServerPlan
from strategies.curious import HonestButCurious
from tests.experiments.plain import flat, plain_gradient, true_batches
from tests.experiments.running import observations, results, run
from tests.grid import serve, set_up
from tests.helpers import attack_all

STRATEGIES = ["fedsgd", "fedavg", "fedprox", "fedadam"]
LOCAL_DP = {
    "name": "flwr.clientapp.mod:LocalDpMod",
    "clipping_norm": 1,
    "sensitivity": 1e-4,
    "epsilon": 1,
    "delta": 1e-5,
}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_wrapping_changes_no_bit_of_the_model(tmp_path, monkeypatch, strategy):
    folder, grid = set_up(
        tmp_path, monkeypatch, server={"strategy": strategy}, dropout=True, defenses=["noise"]
    )
    plan, trained, captured = ServerPlan.load(folder.server_plan), [], []
    model, grid = AgreedModel.of(plan.model).build(), Roster(grid, plan, folder).everyone("Training")
    for wrapped in (False, True):
        server = make_strategy(ServerSettings(strategy=strategy), 2)
        if wrapped:
            server = HonestButCurious(
                server, CaptureWriter(folder.captures), lambda _: {"a", "b"}, captured.append
            )
        trained.append(views(server.start(grid, to_record(trained_tensors(model)), 2).arrays))
    torch.testing.assert_close(*trained, rtol=0, atol=0)
    assert not torch.equal(trained[0]["classifier.weight"].float(), model.classifier.weight)
    assert len(captured) == 4


def test_fedsgd_steps_as_one_adam_would(tmp_path, monkeypatch):
    folder = serve(tmp_path, monkeypatch, rounds=3, capture={"rounds": [1, 2, 3]}, server={"lr": 1e-3})
    weights = {name: tensor.clone() for name, tensor in observations(folder.path)["a"].weights().items()}
    optimizer = torch.optim.Adam(weights.values(), lr=1e-3)
    for round_number in (1, 2):
        replies = [each.reply() for each in observations(folder.path, round_number).values()]
        for name, tensor in weights.items():
            tensor.grad = (replies[0][name] + replies[1][name]) / 2
        optimizer.step()
    torch.testing.assert_close(observations(folder.path, 3)["a"].weights(), weights)


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_a_late_weight_difference_is_the_gradient(tmp_path, monkeypatch, strategy):
    server = {"strategy": strategy, "lr": 1e-3}
    folder = serve(tmp_path, monkeypatch, server=server, rounds=2, capture={"rounds": [2]})
    observation = observations(folder.path, 2)["a"]
    seen, true = flat(observation.view().update), flat(plain_gradient(folder.path, observation))
    assert (seen - true).norm() < 1e-3 * true.norm()
    assert {row["token_precision"] for row in attack_all(folder, "token_set")} == {100}


@pytest.mark.parametrize("strategy", ["fedsgd", "fedavg"])
def test_a_rate_of_zero_keeps_the_model_fixed(tmp_path, monkeypatch, strategy):
    server = {"strategy": strategy, "lr": 0}
    folder = serve(tmp_path, monkeypatch, server=server, rounds=2, capture={"rounds": [1, 2]})
    torch.testing.assert_close(
        *(observations(folder.path, number)["a"].weights() for number in (1, 2)), rtol=0, atol=0
    )


def test_an_epoch_covers_the_training_split(tmp_path, monkeypatch):
    folder = serve(
        tmp_path, monkeypatch, upload="weights", training={"epochs": 1}, batch_size=100, max_length=8
    )
    assert [len(batch) for batch in true_batches(folder.path, observations(folder.path)["a"])] == [
        100,
        100,
        100,
        9,
    ]


@pytest.mark.parametrize(
    ("tuning", "parts"),
    [
        ([], {"embeddings", "encoder", "classifier"}),
        (["freeze_embeddings"], {"encoder", "classifier"}),
        ([{"name": "lora", "train_embeddings": True}], {"embeddings", "lora", "classifier"}),
        ([{"name": "lora", "rank": 4}], {"lora", "classifier"}),
    ],
    ids=["full", "frozen", "lora with embeddings", "lora"],
)
def test_only_trained_tensors_travel(tmp_path, monkeypatch, tuning, parts):
    folder = serve(
        tmp_path, monkeypatch, defenses=tuning, rounds=2, capture={"rounds": [2]}, server={"lr": 1e-2}
    )
    observation = observations(folder.path, 2)["a"]
    reply = observation.reply()
    assert {
        "lora" if "lora_" in name else name.removeprefix("bert.").split(".")[0] for name in reply
    } == parts
    assert reply.keys() == observation.weights().keys()
    torch.testing.assert_close(reply, plain_gradient(folder.path, observation), atol=1e-5, rtol=1e-3)


def test_flowers_own_mods_run(tmp_path):
    clipping = "flwr.clientapp.mod:fixedclipping_mod"
    clients = {"a": "builtin:medical", "b": {"path": "builtin:legal", "defenses": [clipping, LOCAL_DP]}}
    server = {"strategy": "fedadam", "lr": 1e-3, "central_dp": {"clipping_norm": 1e-3}}
    folder = run(
        tmp_path, clients=clients, server=server, defenses=[clipping], rounds=2, attacks=["token_set"]
    )
    seen = observations(folder)
    assert flat(seen["a"].update()).norm() == pytest.approx(1e-3, rel=0.01)
    assert flat(seen["b"].update()).std() == pytest.approx(4.845e-4, rel=0.01)
    assert [row["adaptive"] for row in results(folder)["attacks"]] == [False, False]
