import importlib
import json
import sys

import pytest
import torch
import yaml
from flwr.app import Context, RecordDict

import fedsim
from tests.experiments.running import command, write_config
from tests.grid import InProcessGrid, run_job
from tests.helpers import LABELS, RECORDS, TINY, final_weights, write_records

SHRINK = """
from fedsim import Defense

class Shrink(Defense):
    def protect(self, update, generator):
        return {name: tensor / 2 for name, tensor in update.items()}
"""


def table(path, rows):
    lines = [
        f"{'Zelda Quill ' * (1 + n % 2)}{n},{'ill' if n % 2 else 'well'},ward-{'xy'[n < 8]}"
        for n in range(rows)
    ]
    path.write_text("\n".join(["note,state,site", *lines]))
    return {"path": str(path), "text": "note", "label": "state"}


@pytest.fixture
def job(tmp_path):
    clients = {"a": table(tmp_path / "alpha.csv", 10), "b": table(tmp_path / "beta.csv", 33)}
    return {"task": "classification", "clients": clients, "rounds": 2, "upload": "weights", "max_length": 12}


def export(folder, **settings):
    return command(folder, "fedsim", "export", write_config(folder, **settings), "--out", "project")


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the exported project's own apps."""

    def train(out="served", grid=InProcessGrid, resume=False, run=1):
        monkeypatch.syspath_prepend(tmp_path / "project")
        client, server = (
            importlib.import_module(f"federation.{side}_app").app for side in ("client", "server")
        )
        nodes = grid(2, client)
        for context, name, file in zip(nodes.contexts.values(), "ab", ("alpha", "beta"), strict=True):
            context.run_id = run
            context.node_config = {
                "client": name,
                "data": f"{tmp_path}/{file}.csv",
                "ledger": f"{tmp_path}/{name}",
            }
        server(nodes, Context(run, 1, {}, RecordDict(), {"out": str(tmp_path / out), "resume": resume}))
        return tmp_path / out

    yield train
    for name in [name for name in sys.modules if name.partition(".")[0] == "federation"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "more",
    [
        {"server": {"strategy": "fedprox", "proximal_mu": 5}, "training": {"epochs": 2, "lr": 0.1}},
        {"upload": "gradients", "server": {"optimizer": "sgd", "lr": 0.1}, "masked": ["secure_aggregation"]},
    ],
)
def test_the_project_trains_the_model_that_the_run_trains(tmp_path, job, train, more):
    """Whole batches without dropout, so that the nodes' secret seeds do not matter."""
    (tmp_path / "shrink.py").write_text(SHRINK)
    job |= {**more, "batch_size": 64, "private_seed": "random", "capture": {"rounds": []}}
    job["defenses"] = ["lora", f"{tmp_path}/shrink.py:Shrink", *job.pop("masked", [])]
    run_job(tmp_path / "run", **job)
    assert export(tmp_path, **job).returncode == 0
    (tmp_path / "shrink.py").unlink()
    served = train()
    torch.testing.assert_close(final_weights(served), final_weights(tmp_path / "run"))
    assert final_weights(served)["classifier.bias"].abs().min() > 2e-5
    assert sorted(path.name for path in served.iterdir()) == ["model", "state"]


def test_the_rules_that_scrub_goes_by_travel_with_the_project(tmp_path, job):
    job["clients"]["a"] |= {"sensitive": {"patterns": ["phone"]}, "defenses": ["scrub"]}
    job["clients"]["b"]["sensitive"] = {"patterns": ["phone"]}
    export(tmp_path, **job)
    clients = yaml.safe_load((tmp_path / "project/federation/config.yaml").read_text())["clients"]
    assert (clients["a"]["sensitive"], clients["b"].get("sensitive")) == ({"patterns": ["phone"]}, None)


def test_the_project_holds_nothing_private(tmp_path, job):
    job["clients"]["a"]["sensitive"] = {"regex": {"name": "Zelda"}, "canaries": 3}
    job["clients"]["b"]["partition"] = {"by": "site"}
    done = export(tmp_path, **job, defenses=["dp_sgd"], private_seed=987654321, privacy_ledger="accounts")
    assert "private_seed is left out" in done.stderr
    everything = "".join(file.read_text() for file in (tmp_path / "project").rglob("*.*"))
    for private in ("Zelda", "alpha", "beta", "ward-", "987654321", "accounts", "canaries", str(tmp_path)):
        assert private not in everything.replace("adam_beta", "")
    config = yaml.safe_load((tmp_path / "project/federation/config.yaml").read_text())
    assert config["labels"] == ["ill", "well"]
    assert sorted((name, entry["weight"]) for name, entry in config["clients"].items())[0] == ("a", 1)
    assert sorted(entry["weight"] for entry in config["clients"].values()) == [1, 1, 4]
    assert not (tmp_path / "accounts").exists()


def test_a_resumed_training_pays_once_and_a_second_one_is_refused(tmp_path, job, train):
    class LosesRoundTwo(InProcessGrid):
        def deliver(self, message):
            config = message.content.config_records.get("config", {})
            reply = super().deliver(message)
            if config.get("server-round") == 2:
                raise ConnectionError
            return reply

    export(tmp_path, **job, defenses=["lora", {"name": "dp_sgd", "target_epsilon": 3}])
    with pytest.raises(ConnectionError):
        train(grid=LosesRoundTwo)
    fedsim.load_model(train(resume=True, run=2) / "model")
    with pytest.raises(fedsim.RunError, match="budget for round 1 is spent"):
        train("again", run=3)
    for name in "ab":
        spent = json.loads((tmp_path / name / f"{name}.json").read_text())["privacy"]
        assert (spent["steps"], spent["epsilon"]) == (2, pytest.approx(3, abs=0.02))
        assert not any(b"Zelda" in file.read_bytes() for file in (tmp_path / name).rglob("*.*"))


def test_private_head_tags_from_the_project_within_the_nodes_limit(tmp_path, train):
    class Limited(InProcessGrid):
        def deliver(self, message):
            self.contexts[message.metadata.dst_node_id].node_config["max-epsilon"] = 3
            return super().deliver(message)

    clients = {name: f"{file}.csv" for name, file in (("a", "alpha"), ("b", "beta"))}
    for file in clients.values():
        write_records(tmp_path / file, RECORDS)
    export(tmp_path, clients=clients, defenses=["private_head"], rounds=2, split=[1, 0, 0])
    model, _ = fedsim.load_model(train(grid=Limited) / "model")
    assert tuple(model.config.id2label.values()) == LABELS["ner"]
    assert model.classifier.linear.weight.abs().max() > 1e-3
    with pytest.raises(fedsim.RunError, match="round 1 does not fit its max-epsilon"):
        train("again", Limited, run=2)


def test_with_labels_it_needs_no_data(tmp_path):
    job = {"task": "classification", "clients": {"a": "absent.csv"}}
    assert "absent.csv" in export(tmp_path, **job).stderr
    assert export(tmp_path, **job, labels=["no", "yes"]).returncode == 0
    assert fedsim.agreed_model(tmp_path / "project/federation/config.yaml").labels == ("no", "yes")
    assert "never overwritten" in export(tmp_path, **job, labels=["no", "yes"]).stderr


def test_public_text_travels_with_the_project_and_a_clients_file_does_not(tmp_path, job):
    (tmp_path / "open.txt").write_text("The sky is blue.\nGrass is green.\n")
    refused = export(tmp_path, **job, defenses=[{"name": "optimal_noise", "text": "alpha.csv", "probes": 1}])
    assert (refused.returncode, "a client's own file" in refused.stderr) == (2, True)
    export(tmp_path, **job, defenses=[{"name": "optimal_noise", "text": "open.txt", "probes": 1}])
    (defense,) = yaml.safe_load((tmp_path / "project/federation/config.yaml").read_text())["defenses"]
    assert "Grass is green." in (tmp_path / "project/federation" / defense["text"]).read_text()


def test_a_config_that_learns_nothing_is_refused(tmp_path):
    assert "nothing to deploy" in export(tmp_path, model=TINY, server={"lr": 0}).stderr
    assert not (tmp_path / "project").exists()
