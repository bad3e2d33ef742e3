"""Placement of tokens with small gradients in an update of several steps, where correlation is weak."""

import math

import torch
import torch.nn.functional as F

from attacks._engine.occurrences import Links

# The odds that a token stands at one position alone, as a function of its row's cosine with that input.
_ODDS_SCALE, _COSINE_FLOOR, _COSINE_SCALE, _BASE_ODDS = 4e-3, 1e-6, 3e-3, 0.05
# The log odds that a token of one step stands only once.
_SINGLETON_LOG_ODDS = 8.0
# The weight of a link's residual correlation, and what is added back for a link that is already fitted.
_WEIGHT, _WEIGHT_UNDER_ADAM, _LINKED_BONUS = 2.0, 3.5, 3.0
# A token that already has a link this likely is left as it is.
_LINKED = 0.9


def by_orthogonality(links: Links, linked: torch.Tensor, cosines: torch.Tensor) -> torch.Tensor:
    """The embeddings drift between steps, so a row is orthogonal to its input only to about 1e-3."""
    sizes = cosines.float()
    odds = _ODDS_SCALE / (sizes + _COSINE_FLOOR) * (-sizes / _COSINE_SCALE).exp() + _BASE_ODDS
    return _likeliest(links, linked, odds.log(), _WEIGHT)


def by_steps(links: Links, linked: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    return _likeliest(
        links, linked, torch.where(steps[:, None] < 0, -torch.inf, _SINGLETON_LOG_ODDS), _WEIGHT_UNDER_ADAM
    )


def _likeliest(links: Links, linked: torch.Tensor, odds: torch.Tensor, weight: float) -> torch.Tensor:
    """How likely each token is to stand at each position, and nowhere else."""
    assert links.leanings is not None
    evidence = weight * (links.leanings.float() + _LINKED_BONUS * linked) - weight**2 / 2
    scores = odds + evidence - math.log(linked.shape[1])
    return F.pad(scores, (0, 1)).softmax(1)[:, :-1] * (linked.amax(1, keepdim=True) < _LINKED)
