import pytest
import torch
from flwr.app import Context, RecordDict

from experiments.fedattack import server_app
from fedsim import RunError
from fedsim.base.files import read_json, read_tensors
from tests.experiments.plain import plain_gradient
from tests.experiments.running import observations
from tests.grid import serve, set_up
from tests.helpers import attack_all

TAMPERING = """
from fedsim import Attack, Reconstruction

class Tilt(Attack):
    def tamper(self, weights, round_number):
        weights["classifier.bias"][0] = 7
        return weights

    def reconstruct(self, observation, context):
        return Reconstruction(texts=[])
"""


def test_tampered_weights_reach_the_clients_and_not_the_model(tmp_path, monkeypatch):
    (tmp_path / "tilt.py").write_text(TAMPERING)
    folder = serve(tmp_path, monkeypatch, attacks=[f"{tmp_path}/tilt.py:Tilt"])
    observation = observations(folder.path)["a"]
    assert observation.weights()["classifier.bias"][0] == 7
    torch.testing.assert_close(
        observation.reply(), plain_gradient(folder.path, observation), atol=1e-5, rtol=1e-3
    )
    assert not read_tensors(folder.model / "model.safetensors")["classifier.bias"].any()
    assert all(row["tampered"] for row in attack_all(folder, "token_set"))


def test_only_the_chosen_rounds_are_kept_and_their_weights_once(tmp_path, monkeypatch):
    folder = serve(tmp_path, monkeypatch, rounds=3, capture={"rounds": [2]})
    assert sorted(path.name for path in folder.captures.glob("*.json")) == ["a-r2.json", "b-r2.json"]
    assert [path.name for path in (folder.captures / "weights").iterdir()] == ["r2.safetensors"]


def test_a_missing_reply_fails_the_round(tmp_path, monkeypatch):
    _, grid = set_up(tmp_path, monkeypatch, server={"timeout": 0.2})
    deliver = grid.deliver

    def lose_one(message):
        lost = (message.metadata.message_type, message.metadata.dst_node_id) == ("train", 3)
        return None if lost else deliver(message)

    monkeypatch.setattr(grid, "deliver", lose_one)
    with pytest.raises(RunError, match="Client 'b' sent nothing, because no reply came"):
        server_app(grid, Context(1, 1, {}, RecordDict(), {}))


def test_a_ledger_carries_epsilon_into_the_next_run(tmp_path, monkeypatch):
    settings = {
        "privacy_ledger": str(tmp_path / "ledger"),
        "defenses": ["lora", {"name": "dp_sgd", "max_epsilon": 0.95}],
    }
    serve(tmp_path / "first", monkeypatch, **settings)
    with pytest.raises(RunError, match=r"'dp_sgd' stopped it.*past max_epsilon"):
        serve(tmp_path / "second", monkeypatch, rounds=50, **settings)
    steps = read_json(tmp_path / "ledger" / "a.json")["privacy"]["steps"]
    assert steps >= len(read_json(tmp_path / "second/run/state/progress.json")["rounds"]) + 1
