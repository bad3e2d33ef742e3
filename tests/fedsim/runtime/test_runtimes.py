"""A job on a Ray cluster, across hosts, and through Flower's own `flwr run`."""

import contextlib
import os
import secrets
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml
from flwr.app import Context, RecordDict

from experiments.fedattack import standalone
from fedsim import InputError, RunError
from fedsim.config.loading import load_config
from fedsim.planning.hosts import prepare_node
from fedsim.planning.launch import Launch
from fedsim.planning.run import plan_run
from fedsim.store.plans import ServerPlan
from fedsim.workflow.reporting import report_on
from tests.experiments.running import (
    SCRIPTS,
    free_port,
    results,
    run,
    script,
    started,
    wait_until,
    write_config,
)
from tests.grid import DEFAULTS, InProcessGrid, run_job
from tests.helpers import ROOT

WHERE = """
import os, ray, time
from pathlib import Path
from fedsim import Attack, Reconstruction

def note(kind):
    Path(__file__).with_name(f"{kind}-{ray.get_runtime_context().get_node_id()}").touch()

def mod(message, context, call_next):
    note("trained")
    return call_next(message, context)

class Where(Attack):
    def reconstruct(self, observation, context):
        note("attacked")
        # Holds this node, so that the next task must go to the other.
        for _ in range(300):
            time.sleep(0.1 * (len(list(Path(__file__).parent.glob("attacked-*"))) < 2))
        return Reconstruction(texts=[])
"""
# `ray start` joins a head only by the machine's outside address.
CLUSTER = """
import os, pathlib, time
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "object_store_memory": 200 << 20}
cluster = Cluster(True, head_node_args={**node, "include_dashboard": False})
cluster.add_node(**node)
pathlib.Path("ready").write_text(cluster.address)
os.rename("ready", "address")
time.sleep(600)
"""


@pytest.fixture
def cluster():
    """Two nodes of one CPU each. Yields the address and the settings that a driver needs."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        scratch = Path(name)
        # Without this file, Ray asks cloud metadata addresses.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        shared = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        hub = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
        own = {**shared, "HOME": name, "RAY_TMPDIR": name, "HF_HOME": hub, "HF_HUB_OFFLINE": "1"}
        with started(scratch, "python", "-c", CLUSTER, env=own) as nodes:
            wait_until(lambda: (scratch / "address").exists() or nodes.poll() is not None, 120)
            assert nodes.poll() is None, (scratch / "job.log").read_text()
            yield (scratch / "address").read_text(), shared


def test_a_run_spreads_over_a_cluster(tmp_path, cluster, warm_forks):
    (tmp_path / "where.py").write_text(WHERE)
    job = {"defenses": ["where.py:mod"], "attacks": ["token_set", "where.py:Where"], "control": False}
    folder = run(tmp_path, real=True, env=cluster[1], ray={"address": cluster[0]}, **job)
    assert [len(list(tmp_path.glob(f"{kind}-*"))) for kind in ("trained", "attacked")] == [2, 2]
    assert [row["token_recovery"] for row in results(folder)["attacks"][:3]] == [100] * 3


def test_plain_flwr_run(tmp_path):
    port = free_port()
    env = {
        "FLWR_HOME": str(tmp_path / "flwr"),
        "FLWR_LOCAL_CONTROL_API_PORT": str(port),
        "PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}",
    }
    config = (
        f"out='{tmp_path}/run' set='model={DEFAULTS['model']} rounds=1 max-length=24 attacks=\"[token_set]\"'"
    )
    try:
        done = script(ROOT, "flwr", "run", ".", "--stream", "--run-config", config, env=env)
    finally:
        # Flower leaves the SuperLink that it started running.
        ours = [
            each
            for each in psutil.process_iter(["environ"])
            if (each.info["environ"] or {}).get("FLWR_HOME") == env["FLWR_HOME"]
        ]
        for process in [*(child for each in ours for child in each.children(recursive=True)), *ours]:
            with contextlib.suppress(psutil.Error):
                process.kill()
    assert (tmp_path / "run/results.json").exists(), done.stdout + done.stderr
    found = results(tmp_path / "run")
    assert (found["status"], [each["verdict"] for each in found["verdicts"]]) == ("complete", ["leaks"] * 2)


def across_hosts(tmp_path, on_server="absent.csv", server_seed=0, **node_changes):
    """The server's config names files that it does not have. Each node has its own config and folder."""
    shared = {**DEFAULTS, "task": "classification", "labels": ["medical", "legal"], "attacks": ["token_set"]}
    write_config(
        tmp_path, **{**shared, "clients": {"a": on_server, "b": "absent.csv"}, "private_seed": server_seed}
    )
    grid = InProcessGrid(2)
    for context, (name, source) in zip(grid.contexts.values(), DEFAULTS["clients"].items(), strict=True):
        own = {**shared, "clients": {name: source}, "defenses": ["clip"], **node_changes}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(own))
        context.node_config = {
            "config": str(tmp_path / f"{name}.yaml"),
            "client": name,
            "out": str(tmp_path / name),
        }
    asked = {
        "config": str(tmp_path / "config.yaml"),
        "out": str(tmp_path / "run"),
        "set": "",
        "resume": False,
    }
    standalone.server_app(grid, Context(1, 1, {}, RecordDict(), asked))
    return tmp_path / "run"


def test_across_hosts_the_truth_stays_on_the_nodes_until_it_is_copied(tmp_path):
    folder = across_hosts(tmp_path)
    assert not (folder / "truth").exists()
    assert "trivial" not in results(folder)["utility"]
    assert [(row["scored"], row["defenses"]) for row in results(folder)["attacks"]] == [(False, ["clip"])] * 2
    for truth in tmp_path.glob("[ab]/*/truth"):
        shutil.copytree(truth, folder / "truth", dirs_exist_ok=True)
    report_on(folder, redact=False)
    assert [row["token_recovery"] for row in results(folder)["attacks"]] == [100, 100]
    assert results(folder)["utility"]["trivial"]["test"] == 50


def test_the_server_loads_no_defense_that_only_a_node_has(tmp_path):
    folder = across_hosts(tmp_path, on_server={"path": "absent.csv", "defenses": ["absent.py:Own"]})
    assert results(folder)["status"] == "complete"


def test_each_client_with_a_privacy_account_needs_disk_for_its_last_reply():
    clients = {"a": {"path": "builtin:medical", "partition": 2, "defenses": ["dp_sgd"]}, "b": "builtin:legal"}
    assert plan_run(load_config({**DEFAULTS, "clients": clients}), Launch()).footprint.accounts == 2


@pytest.mark.parametrize("seed", [7, "random"])
def test_a_fixed_seed_on_a_node_is_flagged_there_and_in_the_results(tmp_path, capsys, seed):
    folder = across_hosts(tmp_path, server_seed="random", private_seed=seed, defenses=[])
    assert results(folder)["private_seed_fixed"] is (seed == 7)
    assert ("fedsim: private_seed is fixed" in capsys.readouterr().out) is (seed == 7)


def test_a_node_refuses_another_model(tmp_path):
    with pytest.raises(RunError, match=r"the server's model differs from that of .* in tunings"):
        across_hosts(tmp_path, defenses=["lora"])


def test_a_node_keeps_an_error_about_its_data_in_its_own_log(tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"text": "a note", "label": "Zelda Quill"}')
    with pytest.raises(RunError, match=r"planning raised InputError.*a/logs/clients\.log") as failure:
        across_hosts(tmp_path, clients=dict.fromkeys("ab", "bad.jsonl"))
    assert "Zelda" not in str(failure.value)
    assert "Zelda Quill" in (tmp_path / "a/logs/clients.log").read_text()


def test_sampling_takes_that_many_and_follows_the_seed(tmp_path):
    def samples(name, seed):
        clients = {"a": {"path": "builtin:medical", "partition": 12}}
        job = {"clients": clients, "rounds": 4, "server": {"clients_per_round": 2}, "defenses": ["lora"]}
        found = run_job(
            tmp_path / name, **job, seed=seed, split=[1, 0, 0], attacks=["token_set"], control=False
        )
        firsts = {name: each["round"] for each in found["rounds"][::-1] for name in each["replies"]}
        assert sorted((row["client"], row["round"]) for row in found["attacks"]) == sorted(firsts.items())
        assert {each["verdict"] for each in found["verdicts"]} == {"inconclusive"}
        return [tuple(entry["replies"]) for entry in found["rounds"]]

    first = samples("first", 0)
    assert [len(each) for each in first] == [2] * 4
    assert len(set(first)) > 1
    assert samples("again", 0) == first != samples("other", 1)


def test_an_old_run_id_does_not_bring_a_nodes_old_defenses_back(tmp_path):
    offered = ServerPlan.load(across_hosts(tmp_path) / "state/server.json").model
    assert prepare_node(tmp_path / "a.yaml", "a", tmp_path / "a", offered).client_plan(0).exists()
    (tmp_path / "a.yaml").write_text((tmp_path / "a.yaml").read_text().replace("clip", "dp_sgd"))
    with pytest.raises(InputError, match="another defenses"):
        prepare_node(tmp_path / "a.yaml", "a", tmp_path / "a", offered)
