"""From an update as it arrived to the gradient that an attacker can match."""

import math
from collections.abc import Sequence

import torch

from fedsim.base.tensors import Tensors, total_norm
from fedsim.defense.base import Defense, escapes_attacks, overrides
from fedsim.defense.view import View

_STANDARD_ERRORS = 4
# From the norm of a small gradient to that of DP-SGD's noise on a large model.
_ORDINARY_NORMS = (1.0, 1e5)


def plain_view(received: View, decay: Tensors) -> View:
    """Only the protocol is undone: a weight difference is divided by the distance that SGD travels."""
    training = received.training
    update = {name: tensor for name, tensor in received.update.items() if not training.freezes(name)}
    if training.upload == "gradients":
        return received.replace(update=update)
    factor, imitate = -training.travel, received.imitate

    def as_gradient(name: str, difference: torch.Tensor) -> torch.Tensor:
        if name in decay and (received.unknown_scale or imitate):
            # The decay has lost its size. It is slight, except in unused rows, which hold nothing else.
            if received.family.is_embedding_table(name):
                difference = difference * (difference.sign() * decay[name] < 0).any(1, keepdim=True)
        elif name in decay:
            # An entry that a defense zeroed has lost its decay as well.
            difference = (difference - decay[name]).masked_fill_(difference == 0, 0)
        return difference / factor

    return received.replace(
        update={name: as_gradient(name, tensor) for name, tensor in update.items()},
        noise={name: deviation / -factor for name, deviation in received.noise.items()},
        imitate=(lambda name, guess: imitate(name, guess * factor) / factor) if imitate else None,
    )


def adaptive_view(
    received: View, defenses: Sequence[tuple[str, object]], decay: Tensors, shares: Sequence[float] = (1.0,)
) -> tuple[View, list[str]]:
    """Undo, last first, what happened to the update. Also names the defenses that were allowed for."""
    allowed_for = []

    def allow(view: View, on_the_way_out: bool) -> View:
        for name, defense in reversed(defenses):
            if isinstance(defense, Defense) and overrides(defense, "protect") == on_the_way_out:
                answer = defense.allow_for(view)
                if answer is not None and len(shares) > 1:
                    answer = _for_a_mean(view, answer, shares)
                if answer is not None:
                    view = answer
                    if not escapes_attacks(defense):
                        allowed_for.append(name)
        return view

    training = received.training
    view = plain_view(allow(received, on_the_way_out=True), decay)
    if training.upload == "weights" and training.optimizer != "sgd":
        # Adam's first steps move every weight by about the learning rate, whatever its gradient's size.
        view, is_clipped = view.with_signs_only(), False
    else:
        is_clipped = bool(training.max_grad_norm)
    view = view.replace(dropout=view.dropout or training.dropout != 0)
    view = _at_an_ordinary_size(_with_noise_as_it_arrived(allow(view, on_the_way_out=False)))
    return view.replace(unknown_scale=view.unknown_scale or is_clipped), allowed_for


def _for_a_mean(before: View, answer: View, shares: Sequence[float]) -> View | None:
    """A defense answers for one update. In a mean, noise averages out, and masks and signs are lost."""
    if answer.known.keys() != before.known.keys() or answer.imitate is not before.imitate:
        return None
    added = {name: max(0, total**2 - before.noise.get(name, 0) ** 2) for name, total in answer.noise.items()}
    averaged = {name: variance**0.5 * math.hypot(*shares) for name, variance in added.items()}
    return answer.replace(noise=before.noise).with_noise(averaged)


def _with_noise_as_it_arrived(view: View) -> View:
    """A later defense may have shrunk the declared noise. No tensor is smaller than the noise on it."""
    factor = 1.0
    for name, deviation in view.noise.items():
        if deviation and name in view.update and (entries := int(view.update[name].count_nonzero())) > 100:
            size = total_norm({name: view.update[name]}) / entries**0.5
            factor = min(factor, size * (1 + _STANDARD_ERRORS / entries**0.5) / deviation)
    return view.replace(noise={name: factor * deviation for name, deviation in view.noise.items()})


def _at_an_ordinary_size(view: View) -> View:
    """An unknown scale tells nothing, and an extreme one would break the attacks' float32 arithmetic."""
    smallest, largest = _ORDINARY_NORMS
    norm = total_norm(view.update) if view.unknown_scale else 0.0
    if not norm or smallest <= norm <= largest:
        return view
    factor = min(min(max(norm, smallest), largest) / norm, torch.finfo(torch.float32).max)
    imitate = view.imitate
    return view.replace(
        update={name: tensor * factor for name, tensor in view.update.items()},
        noise={name: deviation * factor for name, deviation in view.noise.items()},
        imitate=(lambda name, guess: imitate(name, guess) * factor) if imitate else None,
        rescaled_by=factor,
    )
