"""The main command, on Ray and on real processes. The in-process grid gives the same run as either."""

import ipaddress
import json
import re
import shutil

import pytest
import torch

import fedsim
from tests.experiments.plain import plain_gradient
from tests.experiments.running import (
    assert_same_run,
    command,
    observations,
    require,
    results,
    run,
    script,
    started,
    write_config,
)
from tests.grid import without_ray
from tests.helpers import RECORDS, final_weights, write_records

PRIVATE_SEED = 918273645546372819
LAMP = {
    "name": "lamp",
    "steps": 6,
    "init_draws": 2,
    "move_candidates": 3,
    "lm_weight": 0,
    "knowledge": ["lengths"],
}
HOSTILE_NAME = "[bold]small"
SMALL_JOB = {
    "clients": {"a": {"path": "builtin:medical", "defenses": ["clip"]}, "b": "builtin:legal"},
    "dropout": True,
    "split": [96, 2, 2],
    "attacks": ["token_set", "untangle"],
    "server": {"optimizer": "sgd"},
    "control": False,
}


@pytest.fixture(scope="module")
def on_processes(tmp_path_factory):
    """A job that is under way while the simulation of `job` runs, and must not get in its way."""
    folder = tmp_path_factory.mktemp("processes")
    config = write_config(folder, **SMALL_JOB, runtime="processes", ray={"attack_workers": 2})
    with started(folder, "fedsim", "run", config, "--out", "run") as process:
        yield folder, process


@pytest.fixture(scope="module")
def job(tmp_path_factory, on_processes):
    folder = tmp_path_factory.mktemp("job")
    # Its batch is smaller than the others', so that the weighting shows.
    small = write_records(folder / "small.jsonl", RECORDS[:2])
    write_config(
        folder,
        clients={"medical": "builtin:medical", "legal": "builtin:legal", HOSTILE_NAME: small},
        server={"optimizer": "sgd", "lr": 0.5},
        capture={"rounds": [1, 2]},
        attacks=["token_set", LAMP],
        private_seed=PRIVATE_SEED,
    )
    trace = [
        "strace",
        "-f",
        "-qq",
        "--seccomp-bpf",
        "-e",
        "trace=connect,bind,sendto,sendmsg",
        "-o",
        "trace.txt",
    ]
    overrides = 'config="config.yaml" out="run" rounds=2 batch-size=3'
    arguments = ["--app", "experiments.fedattack", "--num-supernodes", 3, "--run-config", overrides]
    # Fetches the model now, if it must, so that the traced run has no reason to.
    fedsim.check_attack(fedsim.base.plugins.find("attack", "token_set", fedsim.Attack)())
    done = script(folder, "flower-simulation", *arguments, prefix=trace if shutil.which("strace") else ())
    assert done.returncode == 0, done.stderr
    return folder / "run", done


def test_the_aggregate_is_the_weighted_mean_of_plain_gradients(job):
    first, second = observations(job[0], 1), observations(job[0], 2)
    gradients = [(each.training.batch_size, plain_gradient(job[0], each)) for each in first.values()]
    assert sorted(size for size, _ in gradients) == [2, 3, 3]
    before, after = first["legal"].weights(), second["legal"].weights()
    for name in before:
        mean = sum(size * gradient[name] for size, gradient in gradients) / 8
        torch.testing.assert_close((before[name] - after[name]) / 0.5, mean, atol=2e-6, rtol=1e-3)


def test_results_hold_scores_beside_chance(job):
    found = results(job[0])
    assert found["format"] == 4
    assert found["status"] == "complete"
    assert found["private_seed_fixed"] is True
    assert found["utility"]["metric"] == "f1"
    assert 0 <= found["utility"]["value"] <= 100
    assert [row["attack"] for row in found["attacks"]] == ["token_set"] * 6 + ["lamp"] * 6
    assert {(row["token_recovery"], row["token_precision"]) for row in found["attacks"][:6]} == {(100, 100)}
    lamp = next(row for row in found["attacks"] if (row["attack"], row["client"]) == ("lamp", "legal"))
    assert (lamp["knowledge"], lamp["steps_run"], len(lamp["records"])) == (["lengths"], 6, 3)
    assert 0 < lamp["chance"]["rougeL"] < 100
    assert len(json.loads((job[0] / "reconstructions/lamp/legal-r1.json").read_text())["texts"]) == 3


def test_the_screen_shows_what_a_reader_must_know(job):
    for words in ("less than its published budget", "given lengths", "identifiers exposed", HOSTILE_NAME):
        assert words in job[1].stdout
    assert "synthetic" in job[1].stderr
    assert "Recovered" not in job[1].stdout


def test_the_folder_is_private_and_holds_no_pickle(job):
    assert job[0].stat().st_mode & 0o777 == 0o700
    files = [path for path in job[0].rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".html", ".json", ".safetensors", ".yaml"}


def test_nothing_that_the_server_holds_has_the_private_seed_or_the_text(job):
    for path in [
        *(job[0] / "captures").rglob("*.*"),
        job[0] / "state/server.json",
        job[0] / "state/progress.json",
    ]:
        assert str(PRIVATE_SEED).encode() not in path.read_bytes()
        assert RECORDS[0].text.encode() not in path.read_bytes()


def test_only_loopback_is_bound_or_reached(job):
    require(shutil.which("strace"), "strace")
    trace = (job[0].parent / "trace.txt").read_text()
    addresses = {
        ipaddress.ip_address(text) for text in re.findall(r'inet_(?:addr|pton)\([^"]*"([^"]+)"', trace)
    }
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses), (
        addresses
    )
    assert "htons(53)" not in trace


def test_the_stored_config_gives_the_same_run_again(job, tmp_path):
    def repeatable(rows):
        return [{**row, "seconds": 0} for row in rows]

    with without_ray():
        again, first = fedsim.run(job[0] / "config.yaml", tmp_path / "again"), results(job[0])
    assert repeatable(again["attacks"]) == repeatable(first["attacks"])
    assert again["utility"] == first["utility"]
    weights = [final_weights(folder) for folder in (job[0], tmp_path / "again")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_attacks_run_from_captures_alone(job, tmp_path):
    shutil.copytree(job[0] / "captures", tmp_path / "captures")
    done = script(
        tmp_path,
        "fedsim",
        "attack",
        ".",
        "--attack",
        "tag",
        "--set",
        "steps=2",
        env={"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"},
    )
    assert done.returncode == 0, done.stderr
    rows = results(tmp_path)["attacks"]
    assert [(row["status"], row["rougeL"], bool(row["texts"])) for row in rows] == [("ok", None, True)] * 6
    done = command(tmp_path, "fedsim", "attack", ".", "--attack", "tag", "--set", "knowledge=[labels]")
    assert done.returncode == 2
    assert "comes from truth/" in done.stderr


def test_an_existing_run_is_not_overwritten(job):
    before = (job[0] / "results.json").read_bytes()
    with pytest.raises(fedsim.InputError, match="never overwrites"):
        fedsim.run(job[0] / "config.yaml", job[0])
    assert (job[0] / "results.json").read_bytes() == before


def test_real_processes_and_attacks_on_ray_give_the_same_run(on_processes, tmp_path):
    (folder, process), plain = on_processes, run(tmp_path, **SMALL_JOB)
    assert process.wait(400) == 0, (folder / "job.log").read_text()
    assert_same_run(plain, folder / "run", atol=1e-6)
    assert all(row["rougeL"] > row["chance"]["rougeL"] for row in results(plain)["attacks"][2:])
