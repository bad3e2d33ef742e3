"""Places for the faint tokens of an update of several steps, which correlation alone leaves open."""

import math

import torch
import torch.nn.functional as F

from attacks._engine.occurrences import Links

# Of a lone token's cosine with its input: the scale of its odds, its usual bounds, and the odds of any other.
_BY_CHANCE, _ROUNDED, _DRIFTED, _UNSURE = 4e-3, 1e-6, 3e-3, 0.05
# The log odds that a token of one step stands only once.
_LONE = 8.0
# The weight of a link's leaning, and the leaning that a link which is made has used up.
_WEIGHT, _WEIGHT_UNDER_ADAM, _USED_UP = 2.0, 3.5, 3.0
# From this probability on, a token is left as it is.
_LINKED = 0.9


def by_orthogonality(links: Links, linked: torch.Tensor, cosines: torch.Tensor) -> torch.Tensor:
    """The embeddings drift between steps, so a row is only nearly orthogonal to its input."""
    sizes = cosines.abs().float()
    odds = _BY_CHANCE / (sizes + _ROUNDED) * (-sizes / _DRIFTED).exp() + _UNSURE
    return _likeliest(links, linked, odds.log(), _WEIGHT)


def by_steps(links: Links, linked: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    return _likeliest(links, linked, torch.where(steps[:, None] < 0, -torch.inf, _LONE), _WEIGHT_UNDER_ADAM)


def _likeliest(links: Links, linked: torch.Tensor, odds: torch.Tensor, weight: float) -> torch.Tensor:
    """How likely each token is to stand at each position, and nowhere else."""
    assert links.leanings is not None
    evidence = weight * (links.leanings.float() + _USED_UP * linked) - weight**2 / 2
    scores = odds + evidence - math.log(linked.shape[1])
    return F.pad(scores, (0, 1)).softmax(1)[:, :-1] * (linked.amax(1, keepdim=True) < _LINKED)
