import sys
from types import SimpleNamespace

import pytest
import torch

from fedsim import InputError
from fedsim.base import limits
from fedsim.base.seeds import seeded
from fedsim.config.loading import load_config
from fedsim.config.validation import validate
from fedsim.planning.resources import BackendConfig, Machine, backend_for, share_machine
from fedsim.runtime.processes import node_settings
from fedsim.runtime.ray_session import object_store_size

GB, BERT_BASE = 1 << 30, 440 << 20


@pytest.mark.parametrize(
    ("machine", "actors", "gpu_share"),
    [
        (Machine(2, 24 * GB), 1, 0),
        (Machine(64, 256 * GB), 3, 0),
        (Machine(64, 12 * GB), 1, 0),
        (Machine(16, 128 * GB, 1, 80 * GB), 3, 0.3333),
        (Machine(16, 128 * GB, 1, 8 * GB), 1, 1),
        (Machine(16, 128 * GB, 2, 24 * GB), 3, 0.5),
        (Machine(16, 128 * GB, 8, 80 * GB), 3, 1),
    ],
)
def test_actors_fit_the_machine(machine, actors, gpu_share):
    shared = share_machine(BackendConfig(), machine, 3, BERT_BASE)
    assert shared["init_args"]["num_cpus"] / shared["client_resources"]["num_cpus"] == actors
    assert shared["client_resources"]["num_gpus"] == gpu_share


def test_a_small_adapter_does_not_hide_the_frozen_model_and_its_activations():
    shared = share_machine(
        BackendConfig(), Machine(16, 128 * GB, 1, 16 * GB), 8, 1 << 20, unsent_bytes=6 * GB
    )
    assert shared["client_resources"]["num_gpus"] == 1


def test_seeding_on_the_cpu_leaves_an_unusable_gpu_alone(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    monkeypatch.setattr("torch.cuda.get_rng_state", lambda device: pytest.fail("CUDA was started"))
    with seeded(3):
        assert torch.initial_seed() == 3


def test_more_than_the_machine_has_is_refused():
    asked = validate(BackendConfig, {"client_resources": {"num_gpus": 1}})
    with pytest.raises(InputError, match="Lower client_resources"):
        share_machine(asked, Machine(2, 24 * GB), 3, BERT_BASE)


def test_ray_cannot_be_pointed_elsewhere():
    with pytest.raises(InputError, match="address"):
        validate(BackendConfig, {"init_args": {"address": "auto"}})


@pytest.fixture
def large_host(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=256 * GB, available=200 * GB))
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")


V2 = {
    "cpu.max": "450000 100000",
    "memory.max": 8 * GB,
    "memory.current": 5 * GB,
    "memory.stat": f"anon {2 * GB}\nactive_file {GB}\ninactive_file {2 * GB}",
}
V1 = {
    "cpu/cpu.cfs_quota_us": 450000,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 8 * GB,
    "memory/memory.usage_in_bytes": 5 * GB,
    "memory/memory.stat": f"inactive_file 0\ntotal_active_file {GB}\ntotal_inactive_file {2 * GB}",
}
NO_LIMITS = {"cpu.max": "max 100000", "memory.max": "max"}
LIMITED, WHOLE = (4, 8 * GB, 6 * GB), (64, 256 * GB, 200 * GB)


def below(group, files):
    return {f"{group}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", V2, LIMITED),
        ("0::/slurm/job/step", below("slurm/job", V2) | below("slurm/job/step", NO_LIMITS), LIMITED),
        ("4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/", V1, LIMITED),
        ("4:memory:/job\n2:cpu:/job", {name.replace("/", "/job/"): V1[name] for name in V1}, LIMITED),
        ("0::/", NO_LIMITS, WHOLE),
        (
            "4:memory:/\n2:cpu:/",
            V1 | {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 2**63},
            WHOLE,
        ),
        ("0::/", {"cpu.max": "50000 100000"}, (1, *WHOLE[1:])),
        (None, {}, WHOLE),
    ],
)
def test_control_groups_limit_the_machine(tmp_path, large_host, membership, files, expected):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    machine = Machine.this_one(False)
    assert (machine.cpus, limits.memory_limit(), machine.memory) == expected


@pytest.mark.parametrize(
    ("platform", "shared_memory", "size"),
    [("darwin", 0, 2 * GB), ("linux", 64 << 20, 10**10), ("linux", 100 * GB, 20 * GB)],
)
def test_ray_accepts_the_object_store(tmp_path, monkeypatch, large_host, platform, shared_memory, size):
    from ray._private.services import determine_plasma_store_config

    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr("ray._private.utils.get_shared_memory_bytes", lambda: shared_memory)
    monkeypatch.setattr("ray._common.utils.get_system_memory", lambda: 256 * GB)
    assert determine_plasma_store_config(object_store_size(20 * GB), str(tmp_path))[2] == size
    if size < 20 * GB:
        with pytest.raises(ValueError, match="exceeds"):
            determine_plasma_store_config(20 * GB, str(tmp_path))


@pytest.mark.parametrize(
    ("runtime", "free", "outcome"),
    [
        ("simulation", 80, 0.25),
        ("simulation", 6, 1),
        ("simulation", 2, r"at least 3.1 GB on a GPU, and one has 2.1 GB free"),
        ("processes", 6, r"at least 12.3 GB on a GPU for 4 clients at once"),
    ],
)
def test_sizing_goes_by_a_gpus_free_memory(monkeypatch, large_host, runtime, free, outcome):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda index: ([80 * GB, free * GB][index], 80 * GB))
    job = load_config({"runtime": runtime}), BackendConfig(), 8, BERT_BASE, 2 * GB
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=outcome):
            backend_for(*job)
    else:
        assert backend_for(*job)["client_resources"]["num_gpus"] == outcome


@pytest.mark.parametrize(
    ("visible", "gpus", "given"),
    [
        (None, 4, ["0", "1", "2"]),
        (None, 2, ["0", "1", "0"]),
        ("5, 7", 2, ["5", "7", "5"]),
        ("GPU-ab,GPU-cd,-1", 2, ["GPU-ab", "GPU-cd", "GPU-ab"]),
        (None, 0, [None] * 3),
    ],
)
def test_each_supernode_has_its_own_gpu(monkeypatch, visible, gpus, given):
    monkeypatch.setattr("os.environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert [node_settings(index, 1, gpus).get("CUDA_VISIBLE_DEVICES") for index in range(3)] == given
