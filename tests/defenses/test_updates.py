"""The arithmetic of the defenses that change the update."""

import pytest
import torch

from defenses.clip import Clip
from defenses.noise import Noise
from defenses.prune import Prune
from defenses.quantize import Quantize
from fedsim import Defense, check_defense
from fedsim.base.plugins import installed_names
from fedsim.config.schema import PluginEntry
from fedsim.defense.loading import load_defense


def update():
    source = torch.Generator().manual_seed(0)
    return {"a": torch.randn(300, 200, generator=source), "b": 0.01 * torch.randn(5000, generator=source)}


def protected(defense):
    return defense.protect(update(), torch.Generator().manual_seed(1))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


@pytest.mark.parametrize(
    "entry",
    [
        *installed_names("defense"),
        {"name": "prune", "method": "magnitude"},
        {"name": "noise", "distribution": "laplace"},
        {"name": "quantize", "bits": 1},
        {"name": "prune", "error_feedback": True},
        {"name": "quantize", "error_feedback": True},
        {"name": "scrub", "method": "surrogate"},
    ],
    ids=str,
)
def test_every_defense_keeps_the_contract(entry):
    defense = load_defense(PluginEntry.model_validate(entry))
    check_defense(defense)
    if strength := defense.strength:
        for value in (strength.weakest, strength.strongest):
            assert getattr(type(defense)(**{strength.option: value}), strength.option) == value


@pytest.mark.parametrize(
    ("protect", "breach"),
    [
        (lambda update: {name: tensor.mul_(2) for name, tensor in update.items()}, "modified its input"),
        (lambda update: {name: tensor.half() for name, tensor in update.items()}, "dtype"),
        (lambda update: {name: tensor.flatten() for name, tensor in update.items()}, "shape"),
        (lambda update: dict(list(update.items())[1:]), "dropped the tensor"),
        (lambda update: {name: tensor / tensor.norm() for name, tensor in update.items()}, "NaN"),
        (lambda update: {name: torch.randn_like(tensor) for name, tensor in update.items()}, "randomness"),
        (lambda update: None, "NoneType"),
    ],
)
def test_the_contract_check_names_a_breach(protect, breach):
    class Faulty(Defense):
        def protect(self, update, generator):
            return protect(update)

    with pytest.raises(AssertionError, match=breach):
        check_defense(Faulty())


@pytest.mark.parametrize("defense", [Prune(), Prune(method="magnitude"), Quantize(bits=2)])
def test_a_zeroed_entry_keeps_no_sign(defense):
    values = flat(protected(defense))
    assert (values == 0).sum() > 1000
    assert not values[values == 0].signbit().any()


def test_magnitude_pruning_equals_sorting():
    expected = flat(update())
    expected[expected.abs().argsort()[: round(0.7 * len(expected))]] = 0
    assert torch.equal(flat(protected(Prune(ratio=0.7, method="magnitude"))), expected)


@pytest.mark.parametrize(("distribution", "kurtosis"), [("gaussian", 3), ("laplace", 6)])
def test_noise_has_its_distribution(distribution, kurtosis):
    added = (flat(protected(Noise(sigma=0.5, distribution=distribution))) - flat(update())).double()
    assert abs(added.mean()) < 0.01
    assert added.std() == pytest.approx(0.5, rel=0.02)
    assert (added**4).mean() / added.var() ** 2 == pytest.approx(kurtosis, rel=0.1)


@pytest.mark.parametrize(
    "defense", [Clip(max_norm=1e6), Prune(ratio=0), Prune(ratio=0, method="magnitude"), Noise(sigma=0)]
)
def test_at_no_strength_nothing_changes(defense):
    assert torch.equal(flat(protected(defense)), flat(update()))


@pytest.mark.parametrize(
    "options", [{"name": "prune"}, {"name": "prune", "method": "magnitude"}, {"name": "quantize", "bits": 2}]
)
def test_error_feedback_sends_the_withheld_part_later(options):
    def missing_after(rounds, **more):
        """One update, and then rounds with nothing new. Each has a new defense, as in a run."""
        state, total, generator = {}, 0, torch.Generator().manual_seed(1)
        for number in range(rounds):
            defense = load_defense(PluginEntry(**options, **more))
            defense.load_state_dict(state)
            total += flat(
                defense.protect({name: each * (not number) for name, each in update().items()}, generator)
            )
            state = defense.state_dict()
        return float((total - flat(update())).norm() / flat(update()).norm())

    assert missing_after(1, error_feedback=True) == missing_after(60) > 0.5
    assert missing_after(60, error_feedback=True) < 0.06
