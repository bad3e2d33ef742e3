"""One record's tokens in their order, from all its anchors at once.

Sweeps find which tokens a record holds, but cannot swap two. The equation is nearly linear in a table
of which token stands where, so that table is fitted whole, by expectation propagation (Minka, 2001).
"""

import torch
import torch.nn.functional as F

from attacks.untangle.anchors.equation import Anchors, Equation, Keys, dot, fitted
from attacks.untangle.draft import SpecialTokens
from attacks.untangle.placement import Placement

_ITERATIONS, _MAX_CELLS = 8, 1400
# A token with a lower expected count in the record is left out, as is a less likely cell.
_MIN_COUNT, _MIN_PROBABILITY = 0.02, 1e-3
# How far the end may move, how many tokens that the beliefs lack are tried, and how often each is expected.
_MAX_END_SHIFT, _NEW_TOKENS, _NEW_COUNT = 4, 4, 0.3
# The noise as a multiple of the residual, and the weight of the rule that a position holds one token.
_NOISE_FACTOR, _CONSTRAINT_WEIGHT = 3.0, 30.0
# The prior's share in the first guess, and the old messages' share in the new ones.
_SMOOTHING, _DAMPING = 0.5, 0.3
_TOLERANCE = 0.02


def ordered(
    equation: Equation,
    anchors: Anchors,
    beliefs: torch.Tensor,
    placement: Placement,
    special: SpecialTokens,
    all_keys: Keys,
) -> torch.Tensor:
    """Better `beliefs`, with the axes (token, position). `all_keys` has every token at one position."""
    start, end = placement.rows_of(placement.tokens.new_tensor(special)).tolist()
    prior = _prior(equation, anchors, beliefs, placement, start, end, all_keys)
    rows, positions = prior.nonzero().T
    prior, keys = prior[rows, positions], equation.keys(rows, positions)
    odds, fixed = equation.odds(anchors, keys), prior == 1
    posterior = torch.where(fixed, 1, beliefs[rows, positions].lerp(prior, _SMOOTHING))
    # The Gaussian that stands in for each cell's prior.
    means, variances = prior.double(), (prior * (1 - prior)).double().clamp_min(1e-9)
    for iteration in range(_ITERATIONS):
        precision, rhs = _linearised(anchors, keys, odds, posterior)
        every = torch.arange(int(positions.max()) + 2, device=rows.device)[:, None]
        # Each position holds one token, or lies behind the end.
        sums = _CONSTRAINT_WEIGHT * ((positions == every) | ((rows == end) & (positions < every))).float()
        precision = precision.addmm_(sums.T, sums).double()
        precision.diagonal().add_(1 / variances)
        factor, failed = torch.linalg.cholesky_ex(precision)
        if failed:
            break
        covariance = torch.cholesky_inverse(factor)
        centres, marginal_variances = (
            covariance @ (rhs + _CONSTRAINT_WEIGHT * sums.sum(0) + means / variances),
            covariance.diagonal(),
        )
        # The cavity distribution: what the anchors and the other cells say of each cell.
        cavity_precision, cavity_shift = (
            (1 / marginal_variances - 1 / variances).clamp_min(1e-9),
            centres / marginal_variances - means / variances,
        )
        probs = (prior.logit(1e-9) + cavity_shift - cavity_precision / 2).sigmoid().masked_fill_(fixed, 1)
        matched = 1 / (1 / (probs * (1 - probs)).clamp_min(1e-6) - cavity_precision).clamp(1, 1e6)
        moved = (probs * (1 / matched + cavity_precision) - cavity_shift) * matched
        means = torch.where(fixed, means, moved.lerp(means, _DAMPING))
        variances = torch.where(fixed, variances, matched.lerp(variances, _DAMPING))
        before, posterior = posterior, ((probs + centres.clamp(0, 1)) / 2).float()
        if (posterior - before).abs().max() < _TOLERANCE:
            break
        kept = (posterior > (_MIN_PROBABILITY if iteration else 0)).nonzero()[:, 0]
        rows, positions, prior, fixed, posterior, means, variances = (
            field[kept] for field in (rows, positions, prior, fixed, posterior, means, variances)
        )
        keys, odds = keys.select(kept), odds[..., kept]
    return torch.zeros_like(beliefs).index_put_((rows, positions), posterior)


def _prior(
    equation: Equation,
    anchors: Anchors,
    beliefs: torch.Tensor,
    placement: Placement,
    start: int,
    end: int,
    all_keys: Keys,
) -> torch.Tensor:
    """The record's tokens, each spread over the positions that the placement allows. 0 rules a cell out."""
    last, positions = int(beliefs[end].argmax()), torch.arange(placement.longest, device=beliefs.device)
    fixed = torch.zeros_like(beliefs).index_put_((anchors.rows, anchors.positions), beliefs.new_ones(()))
    fixed[start, 0] = 1
    free = (fixed.sum(0) == 0) & (positions <= last + _MAX_END_SHIFT)
    counts = (beliefs * free).sum(1)
    counts[_missing(equation, anchors, beliefs, all_keys)] += _NEW_COUNT
    counts[start], counts[end] = 0, 1
    places = (placement.probs * (placement.taken == 0) + placement.rates) * free
    places[end] *= positions > max(int(anchors.positions.max()), last - 2 * _MAX_END_SHIFT)
    prior = (F.normalize(places, p=1) * (counts * (counts > _MIN_COUNT))[:, None]).clamp_max(0.9)
    priority = (prior + beliefs * free * (prior > 0)).flatten()
    least = priority.topk(min(_MAX_CELLS, len(priority))).values[-1].clamp_min(_MIN_PROBABILITY / 4)
    return torch.where(priority.view_as(prior) >= least, prior.clamp_min(1e-4), 0).maximum(fixed)


def _missing(equation: Equation, anchors: Anchors, beliefs: torch.Tensor, all_keys: Keys) -> torch.Tensor:
    """The tokens whose keys, wherever they stand, point most along what the beliefs leave unexplained."""
    rows, positions = (beliefs > _MIN_PROBABILITY).nonzero().T
    keys = equation.keys(rows, positions)
    odds = equation.odds(anchors, keys) * beliefs[rows, positions]
    total = odds.sum(2, keepdim=True)
    grads, prediction = fitted(anchors, odds / total, keys)
    residual = anchors.query_grads - prediction
    shares = equation.odds(anchors, all_keys)
    shares /= shares + total
    weights = shares * (1 - shares) * (grads @ all_keys.values.mT - dot(odds / total, grads @ keys.values.mT))
    weights /= dot(residual, residual).sqrt() + 1e-9
    along = F.normalize(residual, dim=2) @ all_keys.whitened.mT
    spread = (weights.square().sum(1) * all_keys.whitened.square().sum(2)).sum(0).sqrt()
    scores = (weights * along).sum((0, 1)) / (spread + 1e-30)
    scores[beliefs.sum(1) > _NEW_COUNT] = -torch.inf
    return scores.topk(min(_NEW_TOKENS, len(scores))).indices


def _linearised(
    anchors: Anchors, keys: Keys, odds: torch.Tensor, posterior: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The normal equations. A cell adds `b * (key - mean) - a * prediction` to a query's gradient."""
    a = odds / dot(odds, posterior)
    attention = a * posterior
    grads, prediction = fitted(anchors, attention, keys, 1e-3)
    products, mean, residual = (
        grads @ keys.values.mT,
        attention @ keys.whitened,
        anchors.query_grads - prediction,
    )
    left, sizes = dot(residual, residual), dot(anchors.query_grads, anchors.query_grads)
    noise = left + 0.1 * left.mean(0) * sizes / (sizes.mean(0) + 1e-30)
    weights = (_NOISE_FACTOR * noise / residual.shape[2] + 1e-7).rsqrt()
    a, residual = a * weights, residual * weights
    b = a * (products - dot(attention, products))
    precision = a.new_zeros(len(posterior), len(posterior))
    for head, head_keys in zip(b, keys.whitened, strict=True):
        precision.addcmul_(head.T @ head, head_keys @ head_keys.T)
    halves = [
        (b * dot(mean, vector) + a * dot(prediction, vector)) / 2 - b * (vector @ keys.whitened.mT)
        for vector in (mean, prediction)
    ]
    cross = torch.cat(halves).flatten(0, 1).T @ torch.cat([b, a]).flatten(0, 1)
    rhs = b * (residual @ keys.whitened.mT - dot(residual, mean)) - a * dot(residual, prediction)
    return precision.add_(cross).add_(cross.T), rhs.sum((0, 1))
