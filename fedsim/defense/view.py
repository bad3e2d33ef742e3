"""What an attacker makes of an update once it has allowed for the defenses."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch

from fedsim.base.tensors import Tensors
from fedsim.models import Model
from fedsim.models.families import Family, family_among
from fedsim.training.batches import Batch
from fedsim.training.settings import Training

if TYPE_CHECKING:
    from fedsim.defense.agreed import AgreedModel

Imitation = Callable[[str, torch.Tensor], torch.Tensor]


class Contributions(Protocol):
    """What some records add to each step of a defense that trains by itself, in coordinates where its noise
    is the same in every direction.
    """

    def point(self, weights: Tensors) -> torch.Tensor:
        """The trained tensors as one vector. It is linear in them."""

    def at(self, point: torch.Tensor) -> torch.Tensor:
        """A row for each record: how it moves a step from this point, once clipped."""

    def losses(self, point: torch.Tensor) -> torch.Tensor:
        """One for each record."""


@dataclass(frozen=True)
class View:
    """An update as the attacker takes it. `allow_for` gets its output's and returns its input's, through
    `replace(...)` or a method below.

    A guess that is given to `imitate` may have leading axes, for several guesses at once.

    Args:
        update: With all undone that can be.
        training, model: The public settings.
        noise: Each tensor's standard deviation, if any.
        known: Masks of the entries that say something. By default all do.
        imitate: What cannot be undone, as a differentiable function of a tensor's name and a guess.
        unknown_scale, unknown_record_scales: Whether the update, or each record's share, has an unknown
            factor.
        dropout: Whether to learn the dropout masks.
        noise_shape: From a tensor's name to its entries' deviations over their root mean square.
        rescaled_by: The factor that brought an update of unknown scale to an ordinary size.
        contributions: From the model and a batch to its records' `Contributions`.
        inexact_candidates: Whether a true candidate's tokens may differ from those that were trained on.
    """

    update: Tensors
    training: Training = field(default_factory=Training)
    noise: dict[str, float] = field(default_factory=dict)
    known: Tensors = field(default_factory=dict)
    imitate: Imitation | None = None
    unknown_scale: bool = False
    unknown_record_scales: bool = False
    dropout: bool = False
    noise_shape: Callable[[str], torch.Tensor] | None = None
    model: "AgreedModel | None" = None
    rescaled_by: float = 1.0
    contributions: Callable[[Model, Batch], Contributions] | None = None
    inexact_candidates: bool = False

    @functools.cached_property
    def family(self) -> Family:
        """Says which tensor is which."""
        return family_among(self.update)

    def replace(self, **changes: Any) -> "View":
        return dataclasses.replace(self, **changes)

    def with_noise(self, deviation: float | dict[str, float]) -> "View":
        """Allow for further independent noise."""
        added = deviation if isinstance(deviation, dict) else dict.fromkeys(self.update, deviation)
        total = {
            name: (self.noise.get(name, 0) ** 2 + added.get(name, 0) ** 2) ** 0.5 for name in self.update
        }
        return self.replace(noise={name: value for name, value in total.items() if value})

    def imitating(self, step: Imitation) -> "View":
        """Put guesses through `step`, before later defenses' imitations."""
        later = self.imitate
        return self.replace(imitate=(lambda name, guess: later(name, step(name, guess))) if later else step)

    def with_even_noise(self) -> "View":
        """Divide entries and guesses by `noise_shape`.

        That is the best weighting for a fit.
        """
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
        """Allow for entries that kept only their sign."""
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
