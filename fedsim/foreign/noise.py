"""Where the replies of another app contradict the noise that was declared for it."""

import math
from collections import deque

import torch
import torch.nn.functional as F

from fedsim.attack.released import noise_share
from fedsim.base.tensors import Tensors
from fedsim.decision.policy import POLICY
from fedsim.models.families import family_among
from fedsim.training.settings import Training

REPEATED = "noise that repeats in another update, as under a fixed seed, and could be subtracted"
TOO_LITTLE = "an update with less noise than was declared"
_SAMPLED_ENTRIES, _REMEMBERED_UPDATES = 4096, 1000
# Independent noise has a cosine near 0, and the size of a few hundred entries is known to 5%.
_SAME_NOISE, _LEAST_SIZE = 0.5, 0.8


def largest_change(sent: Tensors, reply: Tensors, training: Training) -> Tensors:
    """The update of the largest linear layer that trained, if any did."""
    family = family_among(sent)
    names = [name for name in sent if sent[name].dim() == 2 and not family.is_embedding_table(name)]
    trained = sorted((name for name in names if not training.freezes(name)), key=lambda at: sent[at].numel())
    is_weights = training.upload == "weights"
    return {name: reply[name].float() - is_weights * sent[name].float() for name in trained[-1:]}


def has_too_little(change: Tensors, training: Training) -> bool:
    """Whether an update of DP-SGD is smaller than its noise alone would be. Adam hides the size."""
    multiplier, norm = (training.published.get(key, 0) for key in ("noise_multiplier", "max_grad_norm"))
    deviation = multiplier * norm / training.batch_size
    if training.upload == "weights":
        deviation *= math.hypot(*training.rates()) if training.optimizer == "sgd" else 0
    return any(float(each.square().mean().sqrt()) < _LEAST_SIZE * deviation for each in change.values())


class Repeats:
    """Opacus draws its noise from torch's global generator, which many apps seed."""

    def __init__(self) -> None:
        self.found = False
        self._samples: deque[torch.Tensor] = deque(maxlen=_REMEMBERED_UPDATES)

    def add(self, change: Tensors) -> None:
        if noise_share(change) >= POLICY.noise_dominates:
            sample = F.normalize(next(iter(change.values())).flatten()[:_SAMPLED_ENTRIES], dim=0)
            earlier = (each for each in self._samples if each.shape == sample.shape)
            self.found |= any(float(each @ sample) > _SAME_NOISE for each in earlier)
            self._samples.append(sample)
