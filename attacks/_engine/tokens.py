"""Which tokens a batch held: those whose row of the word-embedding gradient stands out."""

from dataclasses import dataclass

import torch

from fedsim import View

WORDS = "word_embeddings.weight"
POSITIONS = "position_embeddings.weight"
# In robust standard deviations. Noise alone passes this in about one row in a million.
_THRESHOLD = 4.8
_MAD_TO_DEVIATION = 1.4826
# Rows this close to vanishing suggest that others have vanished.
_FEWEST_ENTRIES = 4
_CLEAR_MARGIN = 2


@dataclass(frozen=True)
class Rows:
    # Strongest first.
    indices: torch.Tensor
    # Whether the weakest row found is so clear that none is likely to have been missed.
    complete: bool


def table(view: View, suffix: str) -> torch.Tensor | None:
    return next((tensor for name, tensor in view.update.items() if name.endswith(suffix)), None)


def used_rows(gradient: torch.Tensor, adaptive: bool, mostly_unused: bool = True, noise: float = 0.0) -> Rows:
    """Without `adaptive`, every row that is not zero, as published.

    With it, the rows above the noise floor. Where most rows are unused the floor is measured from them,
    which allows for any mix of noise, pruning, clipping and rounding. Otherwise it follows from `noise`.
    """
    energy = (
        gradient.double().square().sum(1) if gradient.numel() < 2**20 else gradient.norm(dim=1).double() ** 2
    )
    entries = gradient.count_nonzero(dim=1)
    if not adaptive:
        return Rows(entries.nonzero()[:, 0], complete=True)
    # The cube root of a mean of squares is close to normal (Wilson and Hilferty, 1931).
    level = (energy / entries.clamp_min(1)) ** (1 / 3)
    if mostly_unused:
        centre = level.median()
        spread = _MAD_TO_DEVIATION * (level - centre).abs().median()
    else:
        centre = level.new_tensor(noise ** (2 / 3))
        spread = centre * (2 / 9 / entries.median().clamp_min(1)).sqrt()
    found = (level > centre + _THRESHOLD * spread).nonzero()[:, 0]
    found = found[level[found].argsort(descending=True, stable=True)]
    complete = len(found) > 0 and bool(
        entries[found].min() >= _FEWEST_ENTRIES
        and level[found[-1]] > centre + _CLEAR_MARGIN * _THRESHOLD * spread
    )
    return Rows(found, complete)


def leaked_tokens(view: View, adaptive: bool) -> Rows | None:
    """None where the word embeddings were not sent."""
    gradient = table(view, WORDS)
    return None if gradient is None else used_rows(gradient, adaptive)
