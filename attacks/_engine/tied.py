"""A masked-LM head shares the word table, so its softmax gives every row a gradient.

That part is a sum of the head's inputs at the masked positions. The rows of tokens that the batch lacks hold
nothing else, and so show the directions that it leaves free.
"""

import torch
import torch.nn.functional as F

from fedsim import View
from fedsim.data.tasks import find_task

_SAMPLE = 12_000
# Of the directions, where the softmax's part fills them all.
_WEAKEST_SHARE = 0.25
# As a share of the largest variance. Rounding errors lie below it.
_EMPTY = 1e-11
# In robust standard deviations of the logarithm.
_THRESHOLD = 4.5
_SURELY_OUTSIDE = 1e-3
_NOISE_DEVIATIONS = 5


def is_masked_lm(view: View) -> bool:
    return view.model is not None and find_task(view.model.task).is_self_supervised


def input_rows(table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """The rows of the input tokens, a projector that removes the softmax's part, and whether that is exact."""
    sizes = table.norm(dim=1)
    faint = ((sizes > 0) & (sizes <= sizes[sizes > 0].median())).nonzero()[:, 0]
    sample = F.normalize(table[faint[:: max(1, len(faint) // _SAMPLE)]].double(), eps=1e-300)
    variances, directions = torch.linalg.eigh(sample.T @ sample)
    empty, fewest = int((variances < _EMPTY * variances[-1]).sum()), round(_WEAKEST_SHARE * len(variances))
    # The head's norm leaves a direction or two empty in any case.
    exact = empty > fewest // 4
    free = directions[:, : empty if exact else fewest].to(table)
    shares = (table @ free).norm(dim=1) / sizes.clamp_min(1e-30)
    levels = shares[sizes > 0].clamp_min(1e-12).log()
    spread = 1.4826 * (levels - levels.median()).abs().median()
    floor = _SURELY_OUTSIDE if exact else float((levels.median() + _THRESHOLD * spread).exp())
    found = (shares > floor).nonzero()[:, 0]
    return found[shares[found].argsort(descending=True, stable=True)], free @ free.T, exact


def masked_tokens(view: View, vocabulary_size: int) -> torch.Tensor:
    """Tokens that were labels: only a label can make the gradient of its logit's bias negative."""
    for name, bias in view.update.items() if is_masked_lm(view) else ():
        if bias.shape == (vocabulary_size,) and bias.any():
            return (bias < -_NOISE_DEVIATIONS * view.noise.get(name, 0.0)).nonzero()[:, 0]
    return torch.empty(0, dtype=torch.long)
