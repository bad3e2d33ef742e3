"""What a defense tells the attacker, against what it does."""

import pytest
import torch

from defenses.clip import Clip
from defenses.dp_sgd import DpSgd
from defenses.noise import Noise
from defenses.prune import Prune
from defenses.quantize import Quantize
from fedsim import Defense, Training, check_defense
from fedsim.attack.claims import claim_fault
from tests.helpers import RECORDS, capture, observe

WORDS = "bert.embeddings.word_embeddings.weight"


@pytest.fixture(scope="module")
def updates(tmp_path_factory):
    """A gradient and a step of AdamW, without most rows of the word table, which only cost time."""
    settings = {"gradient": {}, "adamw": {"upload": "weights", "optimizer": "adamw", "lr": 5e-5}}
    found = {}
    for kind, training in settings.items():
        update = observe(capture(tmp_path_factory.mktemp(kind), RECORDS[:2], **training)).update()
        found[kind] = {name: tensor[:3000] for name, tensor in update.items() if "layer.1" not in name}
    return found


def plug_in(change, claim=lambda view: view):
    class PlugIn(Defense):
        def protect(self, update, generator):
            return {name: change(tensor, generator) for name, tensor in update.items()}

        def allow_for(self, view):
            return claim(view)

    return PlugIn()


def normal(like, generator):
    return torch.randn(like.shape, generator=generator)


def fault(defense, update):
    return claim_fault([("mine", defense)], update, Training())


def mapped(view, change):
    return {name: change(tensor) for name, tensor in view.update.items()}


@pytest.mark.parametrize("kind", ["gradient", "adamw"])
@pytest.mark.parametrize(
    "defense",
    [
        *(Clip(max_norm=norm) for norm in (1e-60, 1e-41, 1e-22, 1e-3, 1e30)),
        *(Noise(sigma=sigma) for sigma in (0, 1e-44, 1e-12, 1e-3, 1e30)),
        *(Noise(sigma=sigma, distribution="laplace") for sigma in (1e-9, 10)),
        *(Prune(ratio=ratio, method=way) for ratio in (0, 0.9, 0.9999) for way in ("random", "magnitude")),
        *(Quantize(bits=bits) for bits in (1, 2, 3, 8, 16)),
        DpSgd(),
    ],
    ids=repr,
)
def test_shipped_defenses_tell_the_truth(updates, kind, defense):
    assert fault(defense, updates[kind]) is None


def affine_rounding(tensor, generator):
    step = (tensor.max() - tensor.min()).clamp_min(1e-30) / 255
    return ((tensor - tensor.min()) / step).round() * step + tensor.min()


def its_step(view):
    return view.with_noise(mapped(view, lambda tensor: float(tensor.max() - tensor.min()) / 255 / 12**0.5))


TRUE = {
    "undone": plug_in(
        lambda t, g: -2 * t.roll(1, 0), lambda v: v.replace(update=mapped(v, lambda t: t.roll(-1, 0) / -2))
    ),
    "imitated": plug_in(lambda t, g: t.flip(0), lambda v: v.imitating(lambda name, guess: guess.flip(0))),
    "half precision": plug_in(lambda t, g: t.bfloat16().float()),
    "affine rounding": plug_in(affine_rounding, its_step),
    "scaled, then noisy": plug_in(
        lambda t, g: t / 50 + normal(t, g), lambda v: v.with_noise(1).replace(unknown_scale=True)
    ),
    "noise of its own source": plug_in(
        lambda t, g: t + normal(t, torch.Generator().manual_seed(torch.Generator().seed())),
        lambda v: v.with_noise(1),
    ),
    "no claim": plug_in(lambda t, g: t.roll(1, 0), lambda v: None),
}
FALSE = {
    "roll": plug_in(lambda t, g: t.roll(1, 0)),
    "roll of the word table": plug_in(lambda t, g: t.roll(1, 0) if len(t) in (50, 3000) else t.clone()),
    "roll under loud noise": plug_in(
        lambda t, g: t.roll(1, 0) + 10 * normal(t, g), lambda v: v.with_noise(10)
    ),
    "permutation": plug_in(
        lambda t, g: t[torch.randperm(len(t), generator=g)], lambda v: v.replace(unknown_scale=True)
    ),
    "sign flip": plug_in(lambda t, g: -t, lambda v: v.replace(unknown_scale=True)),
    "flipped signs": plug_in(lambda t, g: -t.sign(), lambda v: v.with_signs_only()),
    "sizes for signs": plug_in(lambda t, g: t.abs(), lambda v: v.with_signs_only()),
    "undeclared scale": plug_in(lambda t, g: t * 1e-22),
    "no noise": plug_in(lambda t, g: t.clone(), lambda v: v.with_noise(1e-3)),
    "less noise": plug_in(lambda t, g: t + 1e-4 * normal(t, g), lambda v: v.with_noise(1e-3)),
    "more noise": plug_in(lambda t, g: t + 1e-2 * normal(t, g), lambda v: v.with_noise(1e-3)),
    "fixed noise": plug_in(
        lambda t, g: t + normal(t, torch.Generator().manual_seed(7)), lambda v: v.with_noise(1)
    ),
    "an offset": plug_in(lambda t, g: t + 1, lambda v: v.with_noise(1)),
    "undeclared pruning": plug_in(lambda t, g: t * (normal(t, g) > 0)),
    "a mask over signal": plug_in(
        lambda t, g: t.clone(), lambda v: v.replace(known=mapped(v, lambda t: t == 0))
    ),
    "a blanked view": plug_in(
        lambda t, g: t.clone(),
        lambda v: v.replace(update=mapped(v, torch.zeros_like), known=mapped(v, lambda t: t.isnan())),
    ),
    "an imitation that ignores the guess": plug_in(
        lambda t, g: t.roll(1, 0), lambda v: v.imitating(lambda name, guess: v.update[name])
    ),
}


@pytest.mark.parametrize("case", TRUE)
def test_a_true_claim_passes(updates, case):
    assert fault(TRUE[case], updates["gradient"]) is None


@pytest.mark.parametrize("case", FALSE)
def test_a_false_claim_is_named(updates, case):
    assert "the defense 'mine'" in fault(FALSE[case], updates["gradient"])
    with pytest.raises(AssertionError, match="`allow_for` does not hold"):
        check_defense(FALSE[case])


def test_it_leaves_the_update_and_the_global_generator_alone(updates):
    update = {WORDS: updates["gradient"][WORDS].clone()}
    state = torch.get_rng_state()
    fault(plug_in(lambda tensor, generator: tensor.add_(torch.randn_like(tensor))), update)
    assert torch.equal(update[WORDS], updates["gradient"][WORDS])
    assert torch.equal(torch.get_rng_state(), state)


def test_an_error_is_named_without_its_message(updates):
    found = fault(plug_in(lambda tensor, generator: {}["asthma"]), updates["gradient"])
    assert "KeyError" in found
    assert "asthma" not in found
