"""Seeds that cannot be guessed."""

import numpy as np
import pytest
import torch
from scipy import stats

from fedsim.base import seeds
from fedsim.base.seeds import Secret, derive_seed, seeded, seeded_numpy, torch_generator
from tests.experiments.plain import flat
from tests.experiments.running import observations
from tests.grid import run_job

ONE, OTHER = Secret(1 << 200), Secret(1 << 201)


def test_a_fixed_seed_gives_the_streams_that_it_always_gave():
    assert derive_seed(0, "a", 1).bit_length() <= 63
    assert torch.equal(torch_generator(5).get_state(), torch.Generator().manual_seed(5).get_state())


def test_a_secret_stays_long_however_often_it_is_derived():
    assert derive_seed(derive_seed(ONE, "client"), "round", 1).bit_length() > 200


def test_torch_gets_more_of_a_secret_than_manual_seed_takes(monkeypatch):
    monkeypatch.setattr(seeds, "_short", lambda seed: 0)

    def global_draw(seed):
        with seeded(seed):
            return torch.randn(4)

    for draw in (global_draw, lambda seed: torch.randn(4, generator=torch_generator(seed))):
        assert torch.equal(draw(ONE), draw(ONE))
        assert not torch.equal(draw(ONE), draw(OTHER))


def test_a_secure_stream_rests_on_the_secret_even_where_the_generator_cannot():
    first, second = torch_generator(ONE), torch_generator(OTHER)
    second.set_state(first.get_state())
    assert seeds.secure_rng_from(first).random() != seeds.secure_rng_from(second).random()
    assert seeds.secure_rng_from(first).random() != seeds.secure_rng_from(first).random()


def test_numpys_global_generator_is_seeded_for_one_block():
    before, draws = np.random.get_bit_generator(), []
    for seed in (ONE, ONE, OTHER):
        with seeded_numpy(seed):
            draws.append(np.random.normal())
    assert draws[0] == draws[1]
    assert draws[0] != draws[2]
    assert np.random.get_bit_generator() is before


def test_under_random_every_draw_of_a_client_has_a_secret_behind_it(tmp_path, monkeypatch):
    # Planning throws its trial step away, so that needs no secret.
    monkeypatch.setattr("fedsim.planning.run.try_step", lambda *_: None)
    digest, keyed = seeds._digest, []
    monkeypatch.setattr(seeds, "_digest", lambda *parts: keyed.append(parts) or digest(*parts))
    job = {"defenses": ["lora", "dp_sgd", "noise"], "split": [1, 0, 0], "gradient_canaries": False}
    run_job(tmp_path / "run", private_seed="random", **job)
    keys = [parts for parts in keyed if parts[1] == "key"]
    assert {"poisson", "state", "numpy"} <= {parts[2] for parts in keys}
    assert min(parts[0].bit_length() for parts in keys) > 128
    assert flat(observations(tmp_path / "run")["a"].reply()).std() == pytest.approx(0.5, rel=0.05)


def test_secure_noise_is_gaussian_and_differs_from_block_to_block(monkeypatch):
    monkeypatch.setattr(seeds, "_NOISE_BLOCK", 10_000)
    values = torch.arange(40_000.0).view(200, 200).T / 1000
    noise = (seeds.add_secure_noise(values, 3.0, torch_generator(ONE)) - values).flatten()
    assert stats.kstest(noise / 3, "norm").pvalue > 0.01
    assert (torch.corrcoef(noise.reshape(4, -1)) - torch.eye(4)).abs().max() < 0.04
    assert torch.equal(seeds.add_secure_noise(values, 0, torch_generator(ONE)), values)


def test_secure_noise_is_four_draws_rounded_once():
    values = torch.linspace(0, 1, 1000)
    draws = torch.from_numpy(seeds.secure_rng_from(torch_generator(ONE)).standard_normal((4, 1000)))
    expected = (values.double() + draws.sum(0) / 2).float()
    assert torch.equal(seeds.add_secure_noise(values, 1.0, torch_generator(ONE)), expected)
