"""Each shipped defense under each upload, on records of very unequal length."""

import pytest

from fedsim.base.plugins import installed_names
from fedsim.data.records import Record
from tests.experiments.plain import flat
from tests.experiments.running import observations
from tests.grid import run_job
from tests.helpers import write_records

# Long enough for DP-SGD to take a batch in parts, some of which hold only shorter records.
RECORDS = [
    Record(f"case {n} " + "of chest pain " * [0, 1, 2, 3, 5, 8, 13, 50][n % 8], "ab"[n % 2])
    for n in range(16)
]
SHARED = ("lora", "biases_only", "private_head", "freeze_embeddings", "secure_aggregation")
SHARED += ("ia3", "prefix_tuning", "prompt_tuning")
OWN = [name for name in installed_names("defense") if name not in SHARED]
UPLOADS = {"gradients": {}, "weights": {"upload": "weights", "training": {"epochs": 1}}}


def entry(name):
    if name == "local_steps":
        return {"name": name, "steps": 2}
    return {"name": name, "probes": 1} if name.startswith("optimal") else name


def train(tmp_path, names, upload, shared=()):
    path = write_records(tmp_path / "a.jsonl", RECORDS)
    job = {
        "task": "classification",
        "batch_size": 16,
        "max_length": 256,
        "split": [1, 0, 0],
        **UPLOADS[upload],
    }
    # It sets the steps itself.
    if "local_steps" in names:
        job["training"] = {}
    clients = {name: {"path": path, "defenses": [entry(name)]} for name in names}
    run_job(tmp_path / "run", clients=clients, defenses=list(shared), **job)
    updates = [flat(each.update()) for each in observations(tmp_path / "run").values()]
    assert len(updates) == (1 if "secure_aggregation" in shared else len(names))
    assert all(update.any() and update.isfinite().all() for update in updates)


@pytest.mark.parametrize("upload", UPLOADS)
def test_each_defense_trains(tmp_path, upload):
    train(tmp_path, OWN, upload)


@pytest.mark.parametrize("upload", UPLOADS)
@pytest.mark.parametrize("shared", [["lora", "secure_aggregation"], ["freeze_embeddings"]], ids=str)
def test_each_shared_defense_trains_with_dp_sgd_and_without(tmp_path, upload, shared):
    train(tmp_path, ["dp_sgd", "guard"], upload, shared)
