"""Testing what a defense's `allow_for` tells the attacker against what its `protect` really does.

`protect` runs on an update and on its negative, with the same draws and with others. Under the same draws,
noise cancels in half the difference of the two outputs, however loud it is, and the signal is left.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fedsim.base.seeds import seeded
from fedsim.base.tensors import Tensors
from fedsim.decision.policy import POLICY
from fedsim.defense.base import Defense, overrides
from fedsim.defense.faults import shapes_of, update_fault
from fedsim.defense.view import View
from fedsim.training.settings import Training

if TYPE_CHECKING:
    from fedsim.defense.agreed import AgreedModel

# Entries compared in each tensor: this many of all, and this many of those that are not zero.
_SAMPLE = 1 << 14
_FLOAT = torch.finfo(torch.float32)


def claim_fault(
    defenses: Sequence[tuple[str, object]],
    update: Tensors,
    training: Training,
    model: "AgreedModel | None" = None,
) -> str | None:
    """A sentence on the first defense whose `allow_for` is false on this gradient or weight difference.

    What a defense does outside `protect` is not tested, and one without `allow_for` claims nothing.
    """
    for name, defense in defenses:
        if isinstance(defense, Defense) and overrides(defense, "protect") and overrides(defense, "allow_for"):
            try:
                fault = _Trial(defense, update, training, model).fault()
            except Exception as error:
                # The message might quote the update.
                fault = f"testing it raised {type(error).__name__}"
            if fault:
                return f"What the defense '{name}' tells the attacker in `allow_for` does not hold: {fault}."
    return None


@dataclass(frozen=True)
class _Answer:
    """One tensor's sampled entries after one run of the defense."""

    sent: torch.Tensor
    # From here on, as the view has them.
    seen: torch.Tensor
    known: torch.Tensor
    noise: float
    noise_shape: torch.Tensor
    # What the view expects of the input and of its negative, before any scale and noise.
    expected: torch.Tensor
    opposite: torch.Tensor
    imitates: bool
    unknown_scale: bool

    def residual(self, scale: float) -> torch.Tensor:
        return (self.seen - scale * self.expected) / self.noise_shape


@dataclass(frozen=True)
class _Runs:
    """One tensor's answers. The first three had the same draws."""

    first: _Answer
    repeated: _Answer
    negated: _Answer
    negated_anew: _Answer

    def signal(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The part of the known entries that follows the input: as it is, and as the view expects it."""
        known = self.first.known & self.negated.known
        seen, expected = self.first.seen - self.negated.seen, self.first.expected - self.first.opposite
        return seen[known] / 2, expected[known] / 2

    def is_rearranged(self) -> bool:
        """Rounding, clipping, signs and added noise all keep the order of the entries."""
        seen, expected = self.signal()
        stray = (self.first.seen - self.repeated.seen)[self.first.known]
        if len(seen) < POLICY.claim_fewest_entries or 3 * _size(stray) > _size(seen):
            return False
        if not seen.any():
            return bool(expected.any()) and not self.first.noise and _size(self.first.seen) > _FLOAT.tiny
        products = (seen - seen.median()) * (expected - expected.median())
        agreeing, disagreeing = float(products.clamp_min(0).sum()), -float(products.clamp_max(0).sum())
        return _spread(seen) > 0 and agreeing <= 3 * disagreeing

    def hides_signal(self) -> bool:
        first, hidden = self.first, ~self.first.known & ~self.negated.known
        # The mask's places are the reply's own, unless the view has moved its entries.
        in_place = torch.equal(first.seen[first.known], first.sent[first.known])
        original, again, negated = (
            (trial.sent if in_place else trial.seen)[hidden] for trial in (first, self.repeated, self.negated)
        )
        return (
            _spread(original - negated)
            > 3 * _size(original - again) + _FLOAT.eps * _size(original) + _FLOAT.tiny
        )

    def has_undeclared_error(self, scale: float, faint: float) -> bool:
        first, negated, anew = self.first, self.negated, self.negated_anew
        error = first.residual(scale)[first.known]
        if first.imitates:
            # An imitation is only close, so all that can be measured is the error that is random.
            error = ((negated.seen - anew.seen) / first.noise_shape)[negated.known & anew.known] / 2**0.5
        slight = scale * (POLICY.claim_slight_error[0] * _size(first.expected) + faint) + _FLOAT.tiny
        return _size(error) > first.noise * _margin(len(error)) + slight

    def lacks_declared_noise(self, scale: float) -> bool:
        """Only what changes with the input or the draws is noise: a fixed pattern can be taken off."""
        first, anew = self.first, self.negated_anew
        fresh = (first.residual(scale) - anew.residual(scale))[first.known & anew.known] / 2**0.5
        if len(fresh) < POLICY.claim_fewest_entries:
            return False
        rounded_away = _FLOAT.eps * _size(first.seen[first.known]) + _FLOAT.tiny
        # A defense that clips last has shrunk its own noise too.
        declared = first.noise * min(1.0, scale)
        return declared > (_spread(fresh) + rounded_away) * _margin(len(fresh))


class _Trial:
    def __init__(self, defense: Defense, update: Tensors, training: Training, model: "AgreedModel | None"):
        self.defense, self.training, self.model = defense, training, model
        draws = torch.Generator().manual_seed(0)
        # Jittered, since an update that lies on a grid, as Adam's first step does, is rounded without error.
        self.update = {
            name: torch.rand(tensor.shape, generator=draws).add_(0.5).mul_(tensor.detach().cpu())
            for name, tensor in update.items()
        }
        self.places = {name: _sample(tensor, draws) for name, tensor in self.update.items() if tensor.numel()}

    def fault(self) -> str | None:
        answers = []
        for sign, seed in ((1, 1), (1, 1), (-1, 1), (-1, 2)):
            if not (answer := self._answer(sign, seed)):
                return None
            answers.append(answer)
        tensors = {name: _Runs(*(answer[name] for answer in answers)) for name in self.places}
        scale = _common_scale(list(tensors.values()))
        faint = POLICY.claim_slight_error[1] * _size(
            torch.cat([runs.first.expected for runs in tensors.values()])
        )
        # One that also changes training may have added its noise there.
        adds_all_its_noise = not overrides(self.defense, "configure")
        for name, runs in tensors.items():
            if runs.hides_signal():
                return f"entries of {name} that it calls unknown still carry the update"
            if runs.is_rearranged():
                return f"the entries of {name} are not where it says, or not with their signs"
            if runs.has_undeclared_error(scale, faint):
                return f"it changes {name} by far more than it declares"
            if adds_all_its_noise and runs.lacks_declared_noise(scale):
                return f"the noise on {name} is far smaller than it declares, or the same every time"
        return None

    @torch.no_grad()
    def _answer(self, sign: int, seed: int) -> dict[str, _Answer] | None:
        shapes = shapes_of(self.update)
        # Each hook gets a copy of the defense: the attacker's knows nothing that the client's has kept.
        client, attacker = (self.defense.model_copy(deep=True) for _ in range(2))
        with seeded(seed):
            sent = client.protect(
                {name: sign * tensor for name, tensor in self.update.items()},
                torch.Generator().manual_seed(seed),
            )
            sampled = {name: self._at(name, sent[name]) for name in self.places}
            view = attacker.allow_for(View(sent, self.training, model=self.model))
            if view is None:
                return None
            if fault := update_fault(shapes, view.update):
                raise ValueError(fault)
            return {name: self._read(name, sign, sampled[name], view) for name in self.places}

    def _read(self, name: str, sign: int, sent: torch.Tensor, view: View) -> _Answer:
        def expected(sign: int) -> torch.Tensor:
            if view.imitate:
                return self._at(name, view.imitate(name, sign * self.update[name]))
            return sign * self._at(name, self.update[name])

        return _Answer(
            sent=sent,
            seen=self._at(name, view.update[name]),
            known=self._at(name, view.known.get(name, torch.tensor(True))).bool(),
            noise=view.noise.get(name, 0.0),
            noise_shape=self._at(name, view.noise_shape(name) if view.noise_shape else torch.tensor(1.0)),
            expected=expected(sign),
            opposite=expected(-sign),
            imitates=view.imitate is not None,
            unknown_scale=view.unknown_scale,
        )

    def _at(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.expand_as(self.update[name]).take(self.places[name]).double()


def _sample(tensor: torch.Tensor, draws: torch.Generator) -> torch.Tensor:
    if tensor.numel() <= 2 * _SAMPLE:
        return torch.arange(tensor.numel())
    anywhere, used = torch.randint(tensor.numel(), (_SAMPLE,), generator=draws), tensor.flatten().nonzero()
    if len(used) > _SAMPLE:
        used = used[torch.randint(len(used), (_SAMPLE,), generator=draws)]
    return torch.cat([anywhere, used[:, 0]]).unique()


def _common_scale(tensors: Sequence[_Runs]) -> float:
    """The factor on the whole update, by least squares. An unknown factor is never negative."""
    if not tensors[0].first.unknown_scale:
        return 1.0
    seen, expected = map(torch.cat, zip(*(runs.signal() for runs in tensors), strict=True))
    return max(0.0, float(seen @ expected / (expected @ expected))) if expected.any() else 1.0


def _margin(entries: int) -> float:
    """Wider for few entries, whose size is a poor measure of their noise."""
    return POLICY.claim_noise_factor * (1 + 6 / math.sqrt(max(entries, 1)))


def _size(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt()) if len(values) else 0.0


def _spread(values: torch.Tensor) -> float:
    return _size(values - values.median()) if len(values) else 0.0
