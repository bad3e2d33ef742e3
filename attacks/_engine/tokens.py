"""Which tokens a batch held: those whose row of the word-embedding gradient stands out."""

from dataclasses import dataclass

import torch

from attacks._engine.lora import lora_embedding_a
from attacks._engine.tied import input_rows, is_masked_lm
from fedsim import View

# In robust standard deviations. Noise alone passes this in about one row in a million.
_THRESHOLD = 4.8
_MAD_TO_DEVIATION = 1.4826
# Rows this close to vanishing suggest that others have vanished.
_FEWEST_ENTRIES = 4
_CLEAR_MARGIN = 2
# The heavier of the usual tails. A normal distribution's is 3.
LAPLACE_KURTOSIS = 6.0


@dataclass(frozen=True)
class Rows:
    # Strongest first, or in the table's order if the attack does not adapt.
    indices: torch.Tensor
    # Whether the weakest row found is so clear that none is likely to have been missed.
    complete: bool
    # Under tied embeddings: what leaves of a row only the part that inputs added.
    projector: torch.Tensor | None = None


def used_rows(
    gradient: torch.Tensor, adaptive: bool, noise: float | None = None, kurtosis: float = LAPLACE_KURTOSIS
) -> Rows:
    """Without `adaptive`, every row that is not zero, as published.

    With it, the rows above the floor that `noise` and its `kurtosis` give. Without `noise`, the floor is
    measured from the rows, most of them unused. That allows for any mix of noise, pruning and rounding.
    """
    energy = (
        gradient.double().square().sum(1) if gradient.numel() < 2**20 else gradient.norm(dim=1).double() ** 2
    )
    # Counting is slow, and mostly few rows have anything to count.
    filled = torch.logical_or(gradient.amax(1), gradient.amin(1))
    entries = filled.long().masked_scatter(filled, gradient[filled].count_nonzero(dim=1))
    if not adaptive:
        return Rows(entries.nonzero()[:, 0], complete=True)
    # The cube root of a mean of squares is close to normal (Wilson and Hilferty, 1931).
    level = (energy / entries.clamp_min(1)) ** (1 / 3)
    if noise is None:
        centre = level.median()
        spread = _MAD_TO_DEVIATION * (level - centre).abs().median()
    else:
        centre = level.new_tensor(noise ** (2 / 3))
        spread = centre * ((kurtosis - 1) / 9 / entries.median().clamp_min(1)).sqrt()
    found = (level > centre + _THRESHOLD * spread).nonzero()[:, 0]
    found = found[level[found].argsort(descending=True, stable=True)]
    complete = len(found) > 0 and bool(
        entries[found].min() >= _FEWEST_ENTRIES
        and level[found[-1]] > centre + _CLEAR_MARGIN * _THRESHOLD * spread
    )
    return Rows(found, complete)


def table_gradient(view: View, table: str | None) -> tuple[str, torch.Tensor] | None:
    """The name and gradient of an embedding table, or of its adapter, which has the same zero rows."""
    if table in view.update:
        return table, view.update[table]
    if table and (name := lora_embedding_a(table)) in view.update:
        return name, view.update[name].T
    return None


def leaked_tokens(view: View, adaptive: bool) -> Rows | None:
    """None where neither the word embeddings nor an adapter on them were sent."""
    if not (sent := table_gradient(view, view.family.word_table)):
        return None
    name, gradient = sent
    if view.noise_shape:
        even = view.update[name] / view.noise_shape(name)
        gradient = even if name == view.family.word_table else even.T
    # Rows of zeros show that nothing was added, even where most of the vocabulary is in use.
    clean = not view.noise and not view.known and not gradient.any(1).all()
    if not adaptive or not is_masked_lm(view):
        return used_rows(gradient, adaptive, noise=0.0 if clean else None)
    if 2 * gradient.any(1).sum() < len(gradient):
        # After pruning, the model's likeliest guesses pass for inputs.
        return Rows(used_rows(gradient, adaptive).indices, complete=False)
    indices, projector, complete = input_rows(gradient)
    return Rows(indices, complete, projector)
