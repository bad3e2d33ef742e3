import pytest
import torch

from fedsim import InputError
from fedsim.base.seeds import seeded
from fedsim.config.validation import validate
from fedsim.planning.resources import BackendConfig, Machine, share_machine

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
