"""Linking: which slots belong to the same record.

Every pair of slots has an affinity that weights their attention. The gradient of the spans' residual gives
evidence on each pair. That is rounded to records, several times under noise, and the share of roundings that
join a pair becomes its next affinity.
"""

from collections.abc import Sequence

import torch

from attacks.untangle.draft import Draft
from attacks.untangle.encoder import Encoder
from attacks.untangle.fit import Fit
from attacks.untangle.partition import partition
from attacks.untangle.soft_attention import SoftAttention
from attacks.untangle.spans import Span

# Of the evidence's moving average. It rises with each step, and further if few tokens will change.
_MAX_MOMENTUM, _MAX_MOMENTUM_IF_STEADY, _MOMENTUM_STEP = 0.4, 0.65, 0.15
_ROUNDINGS, _TEMPERATURE = 8, 0.3
_SMOOTHING = 0.03
# The evidence added for two anchors of one group, and the residual assumed of a reliable draft.
_SAME_GROUP_BONUS, _UNEXPLAINED_IF_RELIABLE = 0.2, 0.2
# The ridge, as a share of what is unexplained, and its bounds.
_RIDGE_SHARE, _MIN_RIDGE, _MAX_RIDGE = 0.4, 0.02, 0.4
# Pairs more than `_NEAR` positions apart get a small weight, which grows as the residual falls.
_NEAR, _FAR_WEIGHT, _FAR_WEIGHT_GROWTH = 3, 0.3, 1.4
# A right link has no gradient once it is made, so this many deviations are added back for it.
_EXISTING_LINK_BONUS = 3.0
# Each slot's evidence is divided by this power of its norm, so that large gradients do not dominate.
_NORM_EXPONENT = 0.5


class Linker:
    def __init__(self, draft: Draft, end_token: int, steady: bool) -> None:
        """`steady`: few tokens will change from round to round, so old evidence stays true."""
        self._max_momentum = _MAX_MOMENTUM_IF_STEADY if steady else _MAX_MOMENTUM
        self.end_token, self.affinity = end_token, draft.any_record()
        self.evidence = torch.zeros_like(self.affinity)
        # The descent direction of each slot's attention values, from the other slots, for all layers.
        self.value_descent = self.affinity[:, :0]
        self._momentum, self._far_weight, self._unexplained = _MOMENTUM_STEP, _FAR_WEIGHT, 0.5

    def warm_start(self, draft: Draft, reliable: torch.Tensor) -> None:
        """Start from the draft's records where they are `reliable`. The others would be local minima."""
        kept = (reliable[:, None] | reliable) * (1 - _SMOOTHING)
        self.affinity = draft.any_record().lerp_(draft.same_record(), kept)
        if reliable.float().mean() > 0.5:
            self._far_weight, self._unexplained = 1.0, _UNEXPLAINED_IF_RELIABLE

    def step(
        self,
        draft: Draft,
        encoder: Encoder,
        spans: Sequence[Span],
        different_steps: torch.Tensor,
        same_group: torch.Tensor,
    ) -> Draft:
        """Reassigns slots to records. Pairs in `different_steps` are barred, and `same_group` favoured."""
        spread = self._gather(draft, self._gains(draft, encoder, spans))
        ends = (draft.tokens == self.end_token)[:, None] & (draft.positions[:, None] + 1 == draft.positions)
        evidence = (
            self.evidence
            + _SAME_GROUP_BONUS * same_group
            - (ends | ends.T | different_steps) * self.evidence.abs().max()
        )
        positions = draft.positions.cpu().numpy()

        def rounded(evidence: torch.Tensor, sweeps: int) -> Draft:
            owners = partition(evidence.cpu().numpy(), positions, sweeps)
            return draft._replace(owners=torch.from_numpy(owners).to(draft.owners.device))

        self.affinity = _SMOOTHING * draft.any_record()
        for _ in range(_ROUNDINGS):
            noise = torch.randn_like(evidence).mul_(spread)
            joined = rounded(evidence + _TEMPERATURE * (noise + noise.T), 1).same_record()
            self.affinity.add_(joined, alpha=(1 - _SMOOTHING) / _ROUNDINGS)
        return rounded(evidence, 3)

    def follow(self, sources: torch.Tensor, draft: Draft) -> None:
        """Carry on with another set of slots. Each takes over from the old slot that `sources` names."""
        other_position = draft.positions[:, None] != draft.positions
        self.evidence = self.evidence[sources][:, sources] * other_position
        self.affinity = (self.affinity[sources][:, sources] * other_position).fill_diagonal_(1)
        self.value_descent = self.value_descent[sources]

    def _gather(self, draft: Draft, gains: torch.Tensor) -> torch.Tensor:
        """Add to the evidence. Returns its deviation for each pair."""
        distances = (draft.positions[:, None] - draft.positions).abs()
        offsets = distances.flatten().bincount()
        spread = (torch.bincount(distances.flatten(), gains.flatten().square()) / offsets).sqrt().float()
        largest = spread.max().clamp_min(1e-30)
        spread, weight = spread / largest, torch.full_like(spread, self._far_weight)
        weight[: _NEAR + 1] = 1
        fresh = gains / largest + _EXISTING_LINK_BONUS * spread.square()[distances] * self.affinity
        self.evidence.lerp_(fresh * weight[distances], 1 - self._momentum)
        self._momentum = min(self._max_momentum, self._momentum + _MOMENTUM_STEP)
        self._far_weight = max(
            _FAR_WEIGHT, min(self._far_weight * _FAR_WEIGHT_GROWTH, 1.2 - self._unexplained, 1.0)
        )
        return (spread * weight)[distances]

    def _gains(self, draft: Draft, encoder: Encoder, spans: Sequence[Span]) -> torch.Tensor:
        layers = [SoftAttention(layer, draft.positions, self.affinity) for layer in encoder.layers]
        with torch.enable_grad():
            inputs = encoder.embed(draft.tokens, draft.positions)
            activations = encoder.activations(inputs, lambda depth, hidden: layers[depth](hidden))
            units = [span.units(layer) for span, layer in zip(spans, activations, strict=True)]
        ridge, grads = min(max(_RIDGE_SHARE * self._unexplained, _MIN_RIDGE), _MAX_RIDGE), []
        self._unexplained = 0.0
        for span, layer_units in zip(spans, units, strict=True):
            fit = Fit(span, layer_units.detach(), ridge)
            grads.append(fit.logdet_grad())
            self._unexplained += fit.unexplained() / len(spans)
        torch.autograd.backward(units, grads)
        self.value_descent = torch.cat([layer.value_descent for layer in layers], 1)
        gains = torch.stack([layer.gains for layer in layers]).sum(0)
        gains /= gains.norm(dim=1, keepdim=True).clamp_min(1e-15) ** _NORM_EXPONENT
        return (gains + gains.T) * (draft.positions[:, None] != draft.positions)
