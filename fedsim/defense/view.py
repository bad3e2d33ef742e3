"""What an attacker makes of an update once it has allowed for the defenses."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from fedsim.base.tensors import Tensors
from fedsim.models.families import Family, family_among
from fedsim.training.settings import Training

if TYPE_CHECKING:
    from fedsim.defense.agreed import AgreedModel

Imitation = Callable[[str, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class View:
    """A defense's `allow_for` gets the view of its output and returns the view of its input."""

    # The gradient or weight difference, with all undone that can be.
    update: Tensors
    training: Training = field(default_factory=Training)
    # For each tensor, the standard deviation of the noise on an entry. None named: no noise.
    noise: dict[str, float] = field(default_factory=dict)
    # For each tensor, True where an entry says something. None named: everywhere.
    known: Tensors = field(default_factory=dict)
    # What cannot be undone, as a differentiable function of a tensor's name and a guess at it. The guess
    # may have leading axes, for several guesses at once.
    imitate: Imitation | None = None
    # Whether the whole update, or each record's share of it, was multiplied by an unknown factor.
    unknown_scale: bool = False
    unknown_record_scales: bool = False
    # Whether the attacker should learn the dropout masks.
    dropout: bool = False
    # Where the noise differs from entry to entry: a tensor's deviations over their root mean square.
    noise_shape: Callable[[str], torch.Tensor] | None = None
    # The model that the federation agreed on.
    model: "AgreedModel | None" = None
    # What an update of unknown scale was multiplied by, to bring it to an ordinary size.
    rescaled_by: float = 1.0

    @functools.cached_property
    def family(self) -> Family:
        """It knows which of the update's tensors is which."""
        return family_among(self.update)

    def replace(self, **changes: Any) -> "View":
        return dataclasses.replace(self, **changes)

    def with_noise(self, deviation: float | dict[str, float]) -> "View":
        """Allow for independent noise on top of what is allowed for already."""
        added = deviation if isinstance(deviation, dict) else dict.fromkeys(self.update, deviation)
        total = {
            name: (self.noise.get(name, 0) ** 2 + added.get(name, 0) ** 2) ** 0.5 for name in self.update
        }
        return self.replace(noise={name: value for name, value in total.items() if value})

    def imitating(self, step: Imitation) -> "View":
        """Put guesses through `step`, and then through the imitations of the defenses that ran after it."""
        later = self.imitate
        return self.replace(imitate=(lambda name, guess: later(name, step(name, guess))) if later else step)

    def with_even_noise(self) -> "View":
        """Each entry, and every guess at it, over its share of the noise: the best weighting for a fit."""
        shape, imitate = self.noise_shape, self.imitate or (lambda name, guess: guess)
        if shape is None:
            return self
        shapes = {name: shape(name) for name in self.update}
        return self.replace(
            update={name: tensor / shapes[name] for name, tensor in self.update.items()},
            imitate=lambda name, guess: imitate(name, guess) / shapes[name].to(guess),
            noise_shape=None,
        )

    def with_signs_only(self) -> "View":
        """Allow for an update whose entries kept their sign and lost their size."""
        sizes = {
            name: float(tensor.abs().sum() / tensor.count_nonzero().clamp_min(1))
            for name, tensor in self.update.items()
        }

        def soft_sign(name: str, guess: torch.Tensor) -> torch.Tensor:
            axes = tuple(range(-self.update[name].dim(), 0))
            # A true sign has no derivative. This one bends at a third of the typical entry.
            bend = guess.abs().mean(axes, keepdim=True) / 3
            return guess * (guess.square() + bend.square() + 1e-24).rsqrt() * sizes[name]

        return self.imitating(soft_sign)
