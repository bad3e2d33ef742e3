"""Stage 3: which slots belong to the same record.

Every pair of slots has an affinity that weights their attention. The gradient of the spans' residual with
respect to it is evidence on the pair. Evidence is gathered over steps and rounded to records, several times
under noise, and the share of roundings that join a pair becomes its next affinity.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from attacks.untangle.draft import Draft
from attacks.untangle.encoder import Encoder
from attacks.untangle.partition import partition
from attacks.untangle.spans import Fit, Span

_MEMORY, _STEP = 0.8, 0.5
_ROUNDINGS, _TEMPERATURE = 4, 0.35
# Some affinity stays on every pair. Without it, a wrong link would show no gradient towards the right one.
_FIRST_DOUBT, _LEAST_DOUBT, _DOUBT_DECAY = 0.3, 0.1, 0.8
_SMALLEST_AFFINITY = 0.02


class Linker:
    def __init__(self, encoder: Encoder, spans: Sequence[Span], draft: Draft, end_token: int) -> None:
        self.encoder, self.spans, self.end_token = encoder, spans, end_token
        self.affinity = draft.any_record()
        self.evidence = torch.zeros_like(self.affinity)
        # For each slot, the change of its input that the other slots ask for.
        self.wanted = encoder.words.new_zeros(draft.size, encoder.words.shape[1])
        self._doubt = _FIRST_DOUBT

    def step(self, draft: Draft) -> Draft:
        """The draft with its slots reassigned to records."""
        self.evidence.mul_(_MEMORY).add_(self._fresh_evidence(draft))
        apart = (draft.positions[:, None] - draft.positions).abs()
        squares = torch.bincount(apart.flatten(), self.evidence.flatten().square())
        spread = (squares / apart.flatten().bincount()).sqrt().float()[apart]
        ends = (draft.tokens == self.end_token)[:, None] & (draft.positions[:, None] + 1 == draft.positions)
        evidence = self.evidence - (ends | ends.T) * self.evidence.abs().max()
        positions = draft.positions.cpu().numpy()

        def rounded(evidence: torch.Tensor, sweeps: int) -> Draft:
            owners = partition(evidence.cpu().numpy(), positions, sweeps)
            return draft._replace(owners=torch.from_numpy(owners).to(draft.owners.device))

        target = self._doubt * draft.any_record()
        for _ in range(_ROUNDINGS):
            noise = torch.randn_like(evidence).mul_(spread)
            joined = rounded(evidence + _TEMPERATURE * (noise + noise.T), 1).same_record()
            target.add_(joined, alpha=(1 - self._doubt) / _ROUNDINGS)
        self.affinity.lerp_(target, _STEP)
        self._doubt = max(_LEAST_DOUBT, self._doubt * _DOUBT_DECAY)
        return rounded(evidence, 2)

    def follow(self, sources: torch.Tensor, draft: Draft) -> None:
        """Carry on with another set of slots. Each takes over from the old slot that `sources` names."""
        other_position = draft.positions[:, None] != draft.positions
        self.evidence = self.evidence[sources][:, sources] * other_position
        self.affinity = (self.affinity[sources][:, sources] * other_position).fill_diagonal_(1)
        self.wanted = self.wanted[sources]

    def _fresh_evidence(self, draft: Draft) -> torch.Tensor:
        inputs = self.encoder.embed(draft.tokens, draft.positions)
        with torch.enable_grad():
            logs, as_seen = (self.affinity + 1e-9).log().requires_grad_(), inputs.clone().requires_grad_()
            activations = self.encoder.run(inputs, draft.positions, logs, as_seen).activations
            units = [span.units(each) for span, each in zip(self.spans, activations, strict=True)]
        grads = [Fit(span, each.detach()).grad() for span, each in zip(self.spans, units, strict=True)]
        by_pair, by_input = torch.autograd.grad(units, [logs, as_seen], grads)
        self.wanted = F.normalize(-by_input, dim=1)
        by_pair /= self.affinity + _SMALLEST_AFFINITY
        return -(by_pair + by_pair.T) * (draft.positions[:, None] != draft.positions)
