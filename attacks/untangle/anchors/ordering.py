"""One record's tokens in their order, from all its anchors at once.

Sweeps find which tokens a record holds, but cannot swap two. The equation is nearly linear in a table
of which token stands where, so that table is fitted whole, by expectation propagation (Minka, 2001).
"""

import torch
import torch.nn.functional as F

from attacks.untangle.anchors.equation import Anchors, Equation, Keys, dot, fitted
from attacks.untangle.draft import SpecialTokens
from attacks.untangle.placement import Placement

_ITERATIONS, _MOST_CELLS = 8, 1400
# The least that a token is expected in the record, and in a cell, to be kept.
_FAINTEST, _UNLIKELY = 0.02, 1e-3
# How far the end may move, how many tokens that the beliefs lack are tried, and how often each is expected.
_ROOM, _NEW_TOKENS, _NEW_COUNT = 4, 4, 0.3
# The noise as a multiple of the residual, and the weight of the rule that a position holds one token.
_CAUTION, _FIRM = 3.0, 30.0
# The share of the prior in the first guess, and of the old messages in the new.
_DOUBT, _DAMPING = 0.5, 0.3
_SETTLED = 0.02


def ordered(
    equation: Equation,
    anchors: Anchors,
    beliefs: torch.Tensor,
    placement: Placement,
    special: SpecialTokens,
    anywhere: Keys,
) -> torch.Tensor:
    """Better `beliefs`, with the axes (token, position). `anywhere` has every token at one position."""
    start, end = placement.rows_of(placement.tokens.new_tensor(special)).tolist()
    prior = _prior(equation, anchors, beliefs, placement, start, end, anywhere)
    rows, positions = prior.nonzero().T
    prior, keys = prior[rows, positions], equation.keys(rows, positions)
    odds, fixed = equation.odds(anchors, keys), prior == 1
    chances = torch.where(fixed, 1, beliefs[rows, positions].lerp(prior, _DOUBT))
    # The Gaussian that stands in for each cell's prior.
    means, variances = prior.double(), (prior * (1 - prior)).double().clamp_min(1e-9)
    for iteration in range(_ITERATIONS):
        precision, pull = _linearised(anchors, keys, odds, chances)
        every = torch.arange(int(positions.max()) + 2, device=rows.device)[:, None]
        # Each position holds one token, or lies behind the end.
        sums = _FIRM * ((positions == every) | ((rows == end) & (positions < every))).float()
        precision = precision.addmm_(sums.T, sums).double()
        precision.diagonal().add_(1 / variances)
        root, failed = torch.linalg.cholesky_ex(precision)
        if failed:
            break
        covariance = torch.cholesky_inverse(root)
        centres, spreads = (
            covariance @ (pull + _FIRM * sums.sum(0) + means / variances),
            covariance.diagonal(),
        )
        # What the anchors and the other cells say of each cell.
        sharpness, lean = (1 / spreads - 1 / variances).clamp_min(1e-9), centres / spreads - means / variances
        probs = (prior.logit(1e-9) + lean - sharpness / 2).sigmoid().masked_fill_(fixed, 1)
        matched = 1 / (1 / (probs * (1 - probs)).clamp_min(1e-6) - sharpness).clamp(1, 1e6)
        moved = (probs * (1 / matched + sharpness) - lean) * matched
        means = torch.where(fixed, means, moved.lerp(means, _DAMPING))
        variances = torch.where(fixed, variances, matched.lerp(variances, _DAMPING))
        before, chances = chances, ((probs + centres.clamp(0, 1)) / 2).float()
        if (chances - before).abs().max() < _SETTLED:
            break
        kept = (chances > _UNLIKELY * bool(iteration)).nonzero()[:, 0]
        rows, positions, prior, fixed, chances, means, variances = (
            each[kept] for each in (rows, positions, prior, fixed, chances, means, variances)
        )
        keys, odds = keys.select(kept), odds[..., kept]
    return torch.zeros_like(beliefs).index_put_((rows, positions), chances)


def _prior(
    equation: Equation,
    anchors: Anchors,
    beliefs: torch.Tensor,
    placement: Placement,
    start: int,
    end: int,
    anywhere: Keys,
) -> torch.Tensor:
    """The record's tokens, each spread over the positions that the placement allows. 0 rules a cell out."""
    last, positions = int(beliefs[end].argmax()), torch.arange(placement.longest, device=beliefs.device)
    fixed = torch.zeros_like(beliefs).index_put_((anchors.rows, anchors.positions), beliefs.new_ones(()))
    fixed[start, 0] = 1
    free = (fixed.sum(0) == 0) & (positions <= last + _ROOM)
    counts = (beliefs * free).sum(1)
    counts[_missing(equation, anchors, beliefs, anywhere)] += _NEW_COUNT
    counts[start], counts[end] = 0, 1
    places = (placement.probs * (placement.taken == 0) + placement.rates) * free
    places[end] *= positions > max(int(anchors.positions.max()), last - 2 * _ROOM)
    prior = (F.normalize(places, p=1) * (counts * (counts > _FAINTEST))[:, None]).clamp_max(0.9)
    promise = (prior + beliefs * free * (prior > 0)).flatten()
    least = promise.topk(min(_MOST_CELLS, len(promise))).values[-1].clamp_min(_UNLIKELY / 4)
    return torch.where(promise.view_as(prior) >= least, prior.clamp_min(1e-4), 0).maximum(fixed)


def _missing(equation: Equation, anchors: Anchors, beliefs: torch.Tensor, anywhere: Keys) -> torch.Tensor:
    """The tokens whose keys, wherever they stand, point most along what the beliefs leave unexplained."""
    rows, positions = (beliefs > _UNLIKELY).nonzero().T
    keys = equation.keys(rows, positions)
    odds = equation.odds(anchors, keys) * beliefs[rows, positions]
    total = odds.sum(2, keepdim=True)
    grads, prediction = fitted(anchors, odds / total, keys)
    residual = anchors.query_grads - prediction
    shares = equation.odds(anchors, anywhere)
    shares /= shares + total
    weights = shares * (1 - shares) * (grads @ anywhere.values.mT - dot(odds / total, grads @ keys.values.mT))
    weights /= dot(residual, residual).sqrt() + 1e-9
    along = F.normalize(residual, dim=2) @ anywhere.whitened.mT
    spread = (weights.square().sum(1) * anywhere.whitened.square().sum(2)).sum(0).sqrt()
    scores = (weights * along).sum((0, 1)) / (spread + 1e-30)
    scores[beliefs.sum(1) > _NEW_COUNT] = -torch.inf
    return scores.topk(min(_NEW_TOKENS, len(scores))).indices


def _linearised(
    anchors: Anchors, keys: Keys, odds: torch.Tensor, chances: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The cells' normal equations. One adds `b * (key - mean) - a * prediction` to a query's gradient."""
    a = odds / dot(odds, chances)
    attention = a * chances
    grads, prediction = fitted(anchors, attention, keys, 1e-3)
    products, mean, residual = (
        grads @ keys.values.mT,
        attention @ keys.whitened,
        anchors.query_grads - prediction,
    )
    left, sizes = dot(residual, residual), dot(anchors.query_grads, anchors.query_grads)
    noise = left + 0.1 * left.mean(0) * sizes / (sizes.mean(0) + 1e-30)
    weights = (_CAUTION * noise / residual.shape[2] + 1e-7).rsqrt()
    a, residual = a * weights, residual * weights
    b = a * (products - dot(attention, products))
    precision = a.new_zeros(len(chances), len(chances))
    for head, own in zip(b, keys.whitened, strict=True):
        precision.addcmul_(head.T @ head, own @ own.T)
    halves = [
        (b * dot(mean, each) + a * dot(prediction, each)) / 2 - b * (each @ keys.whitened.mT)
        for each in (mean, prediction)
    ]
    cross = torch.cat(halves).flatten(0, 1).T @ torch.cat([b, a]).flatten(0, 1)
    pull = b * (residual @ keys.whitened.mT - dot(residual, mean)) - a * dot(residual, prediction)
    return precision.add_(cross).add_(cross.T), pull.sum((0, 1))
