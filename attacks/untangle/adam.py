"""The gradient behind one step of Adam.

That step is lr * g / (|g| + eps). It is nearly a sign, but how far it falls short of one gives |g| / eps, as
far as the rounding of the weights allows. That is enough for most entries of a large model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from attacks._engine.spectra import gram_eigh
from fedsim import Observation, Tensors, View

# The relative rounding error of the optimizer's float32 arithmetic.
_ROUNDING = 2e-7
# An entry with only a lower bound is estimated at this multiple of that bound.
_UNBOUNDED_FACTOR = 1.7
_MAX_EXCEPTIONS, _NEARLY_ONE = 1e-3, 1 - 1e-12
# Rows whose movements differ by less than this share belong to the same step.
_SAME_STEP_TOLERANCE = 5e-3
_SAMPLE_SIZE, _FULL_STEP, _MIN_STEP_RANGE = 100_000, 0.99, 0.01
# For low-rank completion. The weakest `_NOISE_SHARE` of the singular directions is taken to be noise.
_ITERATIONS, _MOMENTUM, _NOISE_SHARE, _SHRINKAGE = 8, 0.8, 0.1, 10.0


def without_adam(observation: Observation, view: View, low_rank: Sequence[Sequence[str]]) -> View | None:
    """The embedding tables and the layers in `low_rank`, which are grouped by their inputs.

    None where the update is not one bare step of Adam.
    """
    training = view.training
    is_one_step = training.upload == "weights" and training.optimizer != "sgd" and training.steps == 1
    if not is_one_step or len(observation.contributors) > 1 or view.known or view.noise or view.unknown_scale:
        return None
    groups = [[f"{layer}.weight" for layer in layers] for layers in low_rank]
    others = [f"{layer}.bias" for layers in low_rank for layer in layers]
    others += [name for name in view.update if view.family.is_embedding_table(name)]
    if not all(name in view.update for names in groups for name in names):
        return None
    sent, returned = observation.weights(), observation.reply()
    update, noise = Tensors(), dict[str, float]()
    for names in [*groups, *([name] for name in others if name in view.update)]:
        before = torch.cat([training.decayed(name, sent[name].float()) for name in names])
        after = torch.cat([returned[name] for name in names]).float()
        used = (before != after).reshape(len(before), -1).any(1)
        if not (bounds := _bounds(before[used], after[used], training.lr)):
            return None
        if names in groups and _is_coarse((before - after)[used], training.lr):
            return None
        found = bounds.likeliest()
        if names in groups:
            found, error = _completed(found, bounds.low, bounds.high)
            noise |= dict.fromkeys(names, error)
        whole = torch.zeros_like(before).index_put_((used,), found)
        update |= dict(zip(names, whole.split([len(sent[name]) for name in names]), strict=True))
    return view.replace(update=update, noise=noise, imitate=None)


def steps_of(view: View, tokens: torch.Tensor) -> torch.Tensor:
    """Numbers the tokens by the one step that held each, with -1 for the others.

    Such a token's row moves equally far in every entry. Momentum moves it further, the earlier the step.
    """
    steps, table = torch.full_like(tokens, -1), view.update.get(view.family.word_table)
    if table is None or view.training.optimizer == "sgd" or view.training.steps == 1:
        return steps
    low, high = table[tokens.cpu()].abs().quantile(table.new_tensor([0.3, 0.9]), dim=1).to(tokens.device)
    even = (high - low < _SAME_STEP_TOLERANCE * high).nonzero()[:, 0]
    sizes, order = high[even].sort()
    steps[even[order]] = (sizes.diff(prepend=sizes[:1]) > _SAME_STEP_TOLERANCE * sizes).cumsum(0)
    return steps


class _Bounds(NamedTuple):
    """Bounds on each entry of the gradient, in units of eps."""

    low: torch.Tensor
    high: torch.Tensor

    def likeliest(self) -> torch.Tensor:
        least, most = torch.stack([self.low, self.high]).abs().aminmax(dim=0)
        return (self.low + self.high).sign() * torch.minimum((least + most) / 2, _UNBOUNDED_FACTOR * least)


def _bounds(before: torch.Tensor, after: torch.Tensor, lr: float) -> _Bounds | None:
    step = (before.double() - after) / lr
    error = (after.abs().nextafter(2 * after.abs()) - after.abs()).double() / (2 * lr) + _ROUNDING
    if (step.abs() > 1 + error).float().mean() > _MAX_EXCEPTIONS:
        return None
    low, high = ((step + offset).clamp(-_NEARLY_ONE, _NEARLY_ONE) for offset in (-error, error))
    return _Bounds(*((bound / (1 - bound.abs())).float() for bound in (low, high)))


def _is_coarse(steps: torch.Tensor, lr: float) -> bool:
    """Whether a defense clipped or quantised the steps. They then fit Adam's bounds but hide |g|."""
    sizes = steps.flatten()[:_SAMPLE_SIZE].abs() / lr
    return len(sizes) < 2 or bool(
        sizes.quantile(0.9) < _FULL_STEP or sizes.max() - sizes.min() < _MIN_STEP_RANGE
    )


def _completed(matrix: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Alternating projections onto low rank and onto the bounds. Also returns an entry's residual error."""
    if len(matrix) > matrix.shape[1]:
        matrix, error = _completed(matrix.T, low.T, high.T)
        return matrix.T, error
    rows, columns = (matrix.square().mean(axis, keepdim=True).sqrt() + 1e-12 for axis in (1, 0))
    scale, weak = rows * columns, round(_NOISE_SHARE * len(matrix))
    low, high = low / scale, high / scale
    matrix = previous = matrix / scale
    for _ in range(_ITERATIONS):
        ahead, previous = matrix + _MOMENTUM * (matrix - previous), matrix
        squares, vectors = gram_eigh(ahead.T)
        squares = squares.clamp_min(1e-9 * squares[-1])
        kept = squares / (squares + _SHRINKAGE * squares[weak])
        matrix = ((vectors * kept) @ vectors.T @ ahead).clamp_(low, high)
    matrix = matrix * scale
    return matrix, float(torch.linalg.svdvals(matrix)[-1 - weak]) / matrix.shape[1] ** 0.5
