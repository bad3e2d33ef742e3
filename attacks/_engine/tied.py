"""A masked-LM head shares the word table, so its softmax gives every row a gradient.

That part is a sum of the head's inputs at the masked positions. The rows of tokens that the batch lacks hold
nothing else, and so show the directions that it leaves free.
"""

import math

import torch
import torch.nn.functional as F

from attacks._engine.spectra import gram_eigh
from fedsim import View

_SAMPLE = 12_000
# The inputs' rows are among the largest, and the smallest hold little but noise.
_SAMPLED_RANKS = (0.1, 0.5)
# A direction is free if its variance is at most this many times that of the weakest quarter.
_WEAK = 3
# A mask that the model is sure of shows in few rows. Their common directions are taken out afterwards.
_PASSES, _COMMON_SHARE = 3, 0.03
# In robust standard deviations of the logarithmic excess.
_THRESHOLD = 3.3
_LEAST_EXCESS, _CLEAR_EXCESS = 1.0, 9.0
_NOISE_DEVIATIONS = 5


def is_masked_lm(view: View) -> bool:
    return view.model is not None and view.model.objective.is_self_supervised


def input_rows(table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """The inputs' rows, a projector that removes the softmax's part, and whether all rows are clear."""
    table = table / table.abs().max()
    sizes = table.norm(dim=1).double() ** 2
    order = sizes.argsort(descending=True)[: int(sizes.count_nonzero())]
    first, last = (round(share * len(order)) for share in _SAMPLED_RANKS)
    sample = table[order[first : last : max(1, (last - first) // _SAMPLE)]].double()
    variances, directions = gram_eigh(sample)
    free = directions[:, variances <= _WEAK * variances[len(variances) // 4]].to(table)
    for _ in range(_PASSES):
        outside = table @ free
        excess, spread = _excess(outside.norm(dim=1).double() ** 2, sizes, order[:first], order[last:])
        found = (excess > max(_THRESHOLD * float(spread), _LEAST_EXCESS)).nonzero()[:, 0]
        if len(found) < free.shape[1] // 2:
            break
        odd = F.normalize(outside[found], eps=1e-30)
        free = free @ gram_eigh(odd).vectors[:, : -math.ceil(_COMMON_SHARE * free.shape[1])]
    clear = excess > _CLEAR_EXCESS
    # Where the inputs stand far clear, the rows in between are the model's surest guesses.
    complete = bool(clear.any()) and not ((excess > _CLEAR_EXCESS * 0.75) & ~clear).any()
    found = clear.nonzero()[:, 0] if complete else found
    return found[excess[found].argsort(descending=True, stable=True)], free @ free.T, complete


def _excess(
    outside: torch.Tensor, sizes: torch.Tensor, large: torch.Tensor, small: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's energy in the free directions over an unused row's, as a logarithm, and its spread.

    An unused row has noise there, and a share of its own size.
    """
    expected = outside[small].median() + (outside / sizes)[large].quantile(0.1) * sizes
    excess = (outside / expected).clamp_min(1e-12).log()
    excess -= excess[sizes > 0].median()
    return excess, 1.4826 * excess[sizes > 0].abs().median()


def masked_tokens(view: View, vocabulary_size: int) -> torch.Tensor:
    """Tokens that were labels: only a label can make the gradient of its logit's bias negative."""
    for name, bias in view.update.items() if is_masked_lm(view) else ():
        if bias.shape == (vocabulary_size,) and bias.any():
            return (bias < -_NOISE_DEVIATIONS * view.noise.get(name, 0.0)).nonzero()[:, 0]
    return torch.empty(0, dtype=torch.long)
