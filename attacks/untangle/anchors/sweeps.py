"""Sweeps: for each anchor, a distribution over its record's tokens, updated one position at a time."""

from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F

from attacks._engine.lengths import SHORTEST
from attacks.untangle.anchors.equation import Anchors, Equation, Keys, calibrated, dot, whitener
from attacks.untangle.anchors.grouping import grouped
from attacks.untangle.draft import SpecialTokens
from attacks.untangle.placement import Placement

_CANDIDATES = 192
# The weight of a head's log residual, for each of its dimensions. Independent errors would give 1/2.
_LIKELIHOOD_WEIGHT = 0.2
# For the log odds that two anchors share a record: their bound, and the last sweep's share in them.
_MAX_ODDS, _MOMENTUM = 8.0, 0.4
_MIN_END_PRIOR, _MAX_SHARE = 0.05, 0.6
# Log odds: for tokens of different local steps, and for what is given.
_OTHER_STEP, _CERTAIN = -30.0, 1e4


class _Moments(NamedTuple):
    """Under an anchor's attention: the normaliser, the mean product and key, and their covariance."""

    total: torch.Tensor
    product: torch.Tensor
    key: torch.Tensor
    query_grad: torch.Tensor


class Sweeps:
    def __init__(
        self, equation: Equation, anchors: Anchors, placement: Placement, special: SpecialTokens
    ) -> None:
        self._equation, self._anchors, self._placement = equation, anchors, placement
        counts, count, length = placement.probs + placement.rates, len(anchors.rows), placement.longest
        start, end = placement.rows_of(placement.tokens.new_tensor(special))
        self._end_prior = counts[end].clamp_min(_MIN_END_PRIOR).log()
        self._end_prior[: SHORTEST - 1] = -_CERTAIN
        counts[anchors.rows, anchors.positions] = counts[anchors.rows, anchors.positions].clamp_min(1)
        counts[start] = counts[end] = 0
        # Every anchor is a candidate at its position, however many stand there.
        crowd = int(anchors.positions.bincount().max())
        boost = torch.zeros_like(counts).index_put_((anchors.rows, anchors.positions), counts.max())
        rows = (counts + boost).T.topk(min(max(_CANDIDATES, 3 * crowd), len(counts) - 2)).indices
        self._prior = F.normalize(counts.T.gather(1, rows), p=1).log()
        # Each position's candidates, with the end token last.
        self._rows = torch.cat([rows, end.expand(length, 1)], 1).index_fill_(0, start.new_zeros(1), start)
        self._keys = [
            equation.keys(candidates, torch.full_like(candidates, at))
            for at, candidates in enumerate(self._rows)
        ]
        self._columns = (self._rows[anchors.positions] == anchors.rows[:, None]).int().argmax(1)
        self.groups = every = torch.arange(count, device=counts.device)
        # For each anchor and position, the log likelihood of a token and of the end, against nothing.
        self._likelihoods = counts.new_zeros(2, count, length)
        self._likelihoods[0, every, anchors.positions] = _CERTAIN
        inside, ends = self._lengths()
        self._beliefs = torch.cat([self._prior.exp()[:, None] * inside.T[..., None], ends.T[..., None]], 2)
        self._beliefs[anchors.positions, every] = F.one_hot(self._columns, self._rows.shape[1]).to(counts)
        self._odds: torch.Tensor | None = None

    def beliefs(self, anchor: int) -> torch.Tensor:
        """With the axes (token, position)."""
        table = self._beliefs.new_zeros(len(self._placement.tokens), len(self._rows))
        return table.scatter_add_(0, self._rows.T, self._beliefs[:, anchor].T)

    def sweep(self) -> None:
        """Take each position out of the prediction in turn, and try every candidate in its place."""
        anchors = self._anchors
        output_grads = self._output_grads()
        parts = [
            self._sums(at, self._equation.odds(anchors, keys), output_grads @ keys.values.mT)
            for at, keys in enumerate(self._keys)
        ]
        # In float64, since one position may hold nearly all of a sum from which it is taken.
        sums = reduce(torch.add, parts[1:], parts[0].double())
        pairs = self._beliefs.new_zeros(len(anchors.rows), len(anchors.rows))
        for at in (torch.randperm(len(parts) - 1) + 1).tolist():
            keys, here = self._keys[at], (anchors.positions == at).nonzero()[:, 0]
            odds, products = self._equation.odds(anchors, keys), output_grads @ keys.values.mT
            sums -= parts[at]
            evidence = _evidence(anchors, _moments(sums), keys, odds, products).index_fill_(0, here, 0)
            evidence.masked_fill_(self._placement.different_steps(anchors.rows, self._rows[at]), _OTHER_STEP)
            pairs[:, here] = self._against_others(at, evidence, self._columns[here])
            self._revise(at, evidence, here)
            sums += self._sums(at, odds, products)
        pairs = pairs.clamp(-_MAX_ODDS, _MAX_ODDS)
        pairs += self._by_values(_moments(sums).total).clamp(-_MAX_ODDS, _MAX_ODDS)
        pairs.masked_fill_(self._placement.different_steps(anchors.rows, anchors.rows), _OTHER_STEP)
        self._odds = pairs if self._odds is None else pairs.lerp(self._odds, _MOMENTUM)

    def regroup(self, records: int) -> None:
        assert self._odds is not None
        odds, positions = (
            tensor.cpu().numpy() for tensor in (self._odds + self._odds.T, self._anchors.positions)
        )
        self.groups = torch.from_numpy(grouped(odds, positions, records)).to(self.groups)

    def _by_values(self, total: torch.Tensor) -> torch.Tensor:
        """More log odds for each pair: a value's gradient sums the output gradients of its queries."""
        anchors = self._anchors
        odds = self._equation.odds(anchors, self._equation.keys(anchors.rows, anchors.positions))
        both = anchors.output_grads, anchors.value_grads
        white = whitener(*(F.normalize(grads, dim=2) for grads in both))
        sent, received = (grads @ white * anchors.sizes for grads in both)
        directions = F.normalize(sent, dim=2, eps=1e-30)
        received -= directions * dot(received, directions)
        sizes = received.norm(dim=2, keepdim=True).clamp_min(1e-30)
        shares = (odds / (odds + total) * sent.norm(dim=2, keepdim=True) / sizes.mT).clamp_max(_MAX_SHARE)
        left = 1 + shares * (shares - 2 * directions @ (received / sizes).mT)
        return left.log_().sum(0) * (-_LIKELIHOOD_WEIGHT * sent.shape[2])

    def _output_grads(self) -> torch.Tensor:
        """The output gradients, calibrated on the current beliefs."""
        anchors, main, along_null = self._anchors, self._prior.new_zeros(()), self._prior.new_zeros(())
        for at, keys in enumerate(self._keys):
            odds = self._equation.odds(anchors, keys)
            main = main + self._sums(at, odds, anchors.output_grads @ keys.values.mT)
            along_null = along_null + self._sums(at, odds, anchors.null_direction @ keys.values.mT)
        return calibrated(anchors, _moments(main).query_grad, _moments(along_null).query_grad)[0]

    def _sums(self, at: int, odds: torch.Tensor, products: torch.Tensor) -> torch.Tensor:
        """What one position adds to `_Moments`."""
        weights = odds * self._beliefs[at]
        both = weights, weights * products
        return torch.cat(
            [
                *(term.sum(2, keepdim=True) for term in both),
                *(term @ self._keys[at].whitened for term in both),
            ],
            2,
        )

    def _lengths(self) -> tuple[torch.Tensor, torch.Tensor]:
        """How likely each anchor's record is to go on past each position, and to end there."""
        token, end = self._likelihoods.double()
        ends = (token.cumsum(1) - token + end + self._end_prior).softmax(1).float()
        return (1 - ends.cumsum(1)).clamp_min(0), ends

    def _against_others(self, at: int, evidence: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """The log odds of each of `columns` against anything else that could stand there."""
        inside = self._lengths()[0][:, at, None].clamp(0.05, 0.95)
        scores = (evidence[:, :-1] + self._prior[at]).double()
        rest = scores.logsumexp(1, keepdim=True) + (1 + 1e-12 - scores.softmax(1)[:, columns]).log()
        return evidence[:, columns] - torch.logaddexp(rest.float() + inside.log(), (1 - inside).log())

    def _revise(self, at: int, evidence: torch.Tensor, here: torch.Tensor) -> None:
        """A group pools its evidence, unless one of its anchors stands `here`."""
        pooled = torch.zeros_like(evidence).index_add_(0, self.groups, evidence)[self.groups]
        members, placed = (self.groups[:, None] == self.groups[here]).nonzero().T
        pooled[members] = 0
        pooled[members, self._columns[here[placed]]] = _CERTAIN
        scores = pooled[:, :-1] + self._prior[at]
        self._likelihoods[:, :, at] = torch.stack([scores.logsumexp(1), pooled[:, -1]])
        inside, ends = self._lengths()
        self._beliefs[at] = torch.cat([scores.softmax(1) * inside[:, at, None], ends[:, at, None]], 1)


def _moments(sums: torch.Tensor) -> _Moments:
    total = sums[..., :1].clamp_min(1e-20)
    product, (key, both) = sums[..., 1:2] / total, (sums[..., 2:] / total).chunk(2, -1)
    return _Moments(total.float(), product.float(), key.float(), (both - product * key).float())


def _evidence(
    anchors: Anchors, without: _Moments, keys: Keys, odds: torch.Tensor, products: torch.Tensor
) -> torch.Tensor:
    """The log likelihood of each key joining each anchor's record. A head's residual sets its noise.

    A key that takes a share `a` of the attention scales the prediction by `1 - a`, and adds `b` times itself.
    """
    prediction, mean = without.query_grad, without.key
    residual = anchors.query_grads - prediction
    a = odds / (odds + without.total)
    b = (products - without.product).mul_(a).mul_(1 - a)
    along_residual, along_prediction = (
        torch.baddbmm(dot(vector, mean), vector, keys.whitened.mT, beta=2, alpha=-2)
        for vector in (residual, prediction)
    )
    squares = dot(mean, mean) + dot(keys.whitened, keys.whitened).mT
    change = squares.baddbmm_(mean, keys.whitened.mT, alpha=-2).mul_(b).add_(along_residual)
    change.addcmul_(along_prediction, a).mul_(b)
    change.addcmul_(a, torch.addcmul(2 * dot(residual, prediction), a, dot(prediction, prediction)))
    left = change.div_(dot(residual, residual) + 1e-9).add_(1).clamp_min_(1e-4)
    return left.log_().sum(0) * (-_LIKELIHOOD_WEIGHT * residual.shape[2])
