"""Tokens and their rows from LoRA's A gradients in the first layer.

Each row of such a gradient is a weighted sum of that layer's inputs, and so of few words and positions.
"""

import torch

from attacks.untangle.encoder import Encoder

_WORDS_AT_ONCE = 4
# Relative sizes: the residual at which the pursuit stops, and the weight of a row that counts as unused.
_TOLERANCE, _UNUSED = 1e-5, 1e-3
# A token is added only if it explains this many times as much of the residual as the average token.
_MIN_GAIN_RATIO = 6.0
_ABOVE_NOISE = 3.0


def pursue_tokens(gradient: torch.Tensor, encoder: Encoder, positions: int, noise: float) -> torch.Tensor:
    """Orthogonal matching pursuit over the vocabulary. Words that end with no weight are dropped.

    `noise` is the expected length of the error in a column of `gradient`.
    """
    basis = torch.linalg.qr(_with_bias(encoder, encoder.position_rows[:positions]).T).Q
    words = encoder.as_inputs(encoder.words).float()
    words -= words @ basis.float() @ basis.T.float()
    residual, chosen = (
        gradient - gradient @ basis @ basis.T,
        torch.empty(0, dtype=torch.long, device=words.device),
    )
    while residual.norm() > _TOLERANCE * gradient.norm() and 2 * len(chosen) < words.shape[1] - positions:
        gains = (words @ residual.T.float()).square().sum(1) / words.square().sum(1).clamp_min(1e-12)
        best = gains.index_fill_(0, chosen, 0).topk(_WORDS_AT_ONCE)
        if best.values[0] < _MIN_GAIN_RATIO * gains.mean():
            break
        chosen = torch.cat([chosen, best.indices])
        added = encoder.as_inputs(encoder.words[best.indices].double())
        added = torch.linalg.qr((added - added @ basis @ basis.T).T).Q
        basis, residual = torch.cat([basis, added], 1), residual - residual @ added @ added.T
        words -= words @ added.float() @ added.T.float()
    embeddings = torch.cat([encoder.words[chosen].double(), encoder.position_rows[:positions]])
    inverse = _inverse(encoder, embeddings)
    weights, errors = (gradient @ inverse).norm(dim=0), noise * inverse.norm(dim=0)
    return chosen[(weights > (_ABOVE_NOISE * errors).clamp_min(_UNUSED * weights.max()))[: len(chosen)]]


def split_rows(gradient: torch.Tensor, encoder: Encoder, embeddings: torch.Tensor) -> torch.Tensor:
    """Each embedding's weights in the gradient's rows."""
    return (gradient @ _inverse(encoder, embeddings)).T


def _inverse(encoder: Encoder, embeddings: torch.Tensor) -> torch.Tensor:
    return torch.linalg.pinv(_with_bias(encoder, embeddings))[:, : len(embeddings)]


def _with_bias(encoder: Encoder, embeddings: torch.Tensor) -> torch.Tensor:
    return torch.cat(
        [encoder.as_inputs(torch.cat([embeddings, encoder.segment_rows[1:]])), encoder.norm_bias[None]]
    )
