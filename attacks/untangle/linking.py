"""Stage 3: which slots belong to the same record.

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

# The share of old evidence that a step keeps. It rises from step to step, and further if tokens are steady.
_MOST_MEMORY, _MOST_MEMORY_IF_STEADY, _SETTLING = 0.4, 0.65, 0.15
_ROUNDINGS, _TEMPERATURE = 8, 0.3
_DOUBT = 0.03
# The evidence on two anchors of one group, and what a sound draft is taken to leave unexplained.
_ANCHORED, _UNEXPLAINED_IF_SOUND = 0.2, 0.2
# The ridge, as a share of what is unexplained, and its bounds.
_CAUTION, _SMALLEST_RIDGE, _LARGEST_RIDGE = 0.4, 0.02, 0.4
# Evidence on slots that lie further apart counts little until the records have taken shape.
_NEAR, _FAR, _FARTHER = 3, 0.3, 1.4
# The evidence that a right link between neighbours had before it was made, in deviations.
_HELD = 3.0
# The power of a slot's loudness that is taken out of its evidence.
_EVEN = 0.5


class Linker:
    def __init__(self, draft: Draft, end_token: int, steady: bool) -> None:
        """`steady`: few tokens will change from round to round, so old evidence stays true."""
        self._most_memory = _MOST_MEMORY_IF_STEADY if steady else _MOST_MEMORY
        self.end_token, self.affinity = end_token, draft.any_record()
        self.evidence = torch.zeros_like(self.affinity)
        # For each slot, the change of its values that the other slots ask for, with the layers side by side.
        self.wanted = self.affinity[:, :0]
        self._memory, self._far, self._unexplained = _SETTLING, _FAR, 0.5

    def start_over(self, draft: Draft, sound: torch.Tensor) -> None:
        """Before the first step: keep the records of the `sound` slots. Others would trap the search."""
        kept = (sound[:, None] | sound) * (1 - _DOUBT)
        self.affinity = draft.any_record().lerp_(draft.same_record(), kept)
        if sound.float().mean() > 0.5:
            self._far, self._unexplained = 1.0, _UNEXPLAINED_IF_SOUND

    def step(
        self,
        draft: Draft,
        encoder: Encoder,
        spans: Sequence[Span],
        apart: torch.Tensor,
        together: torch.Tensor,
    ) -> Draft:
        """The draft with its slots reassigned to records. Pairs must be `apart`, or lean `together`."""
        spread = self._gather(draft, self._gains(draft, encoder, spans))
        ends = (draft.tokens == self.end_token)[:, None] & (draft.positions[:, None] + 1 == draft.positions)
        evidence = self.evidence + _ANCHORED * together - (ends | ends.T | apart) * self.evidence.abs().max()
        positions = draft.positions.cpu().numpy()

        def rounded(evidence: torch.Tensor, sweeps: int) -> Draft:
            owners = partition(evidence.cpu().numpy(), positions, sweeps)
            return draft._replace(owners=torch.from_numpy(owners).to(draft.owners.device))

        self.affinity = _DOUBT * draft.any_record()
        for _ in range(_ROUNDINGS):
            noise = torch.randn_like(evidence).mul_(spread)
            joined = rounded(evidence + _TEMPERATURE * (noise + noise.T), 1).same_record()
            self.affinity.add_(joined, alpha=(1 - _DOUBT) / _ROUNDINGS)
        return rounded(evidence, 3)

    def follow(self, sources: torch.Tensor, draft: Draft) -> None:
        """Carry on with another set of slots. Each takes over from the old slot that `sources` names."""
        other_position = draft.positions[:, None] != draft.positions
        self.evidence = self.evidence[sources][:, sources] * other_position
        self.affinity = (self.affinity[sources][:, sources] * other_position).fill_diagonal_(1)
        self.wanted = self.wanted[sources]

    def _gather(self, draft: Draft, gains: torch.Tensor) -> torch.Tensor:
        """Add to the evidence. Returns its deviation for each pair."""
        apart = (draft.positions[:, None] - draft.positions).abs()
        offsets = apart.flatten().bincount()
        spread = (torch.bincount(apart.flatten(), gains.flatten().square()) / offsets).sqrt().float()
        largest = spread.max().clamp_min(1e-30)
        spread, weight = spread / largest, torch.full_like(spread, self._far)
        weight[: _NEAR + 1] = 1
        # A right link leaves no gradient once it is made, so what spoke for it is added back.
        fresh = gains / largest + _HELD * spread.square()[apart] * self.affinity
        self.evidence.lerp_(fresh * weight[apart], 1 - self._memory)
        self._memory = min(self._most_memory, self._memory + _SETTLING)
        self._far = max(_FAR, min(self._far * _FARTHER, 1.2 - self._unexplained, 1.0))
        return (spread * weight)[apart]

    def _gains(self, draft: Draft, encoder: Encoder, spans: Sequence[Span]) -> torch.Tensor:
        layers = [SoftAttention(layer, draft.positions, self.affinity) for layer in encoder.layers]
        with torch.enable_grad():
            inputs = encoder.embed(draft.tokens, draft.positions)
            activations = encoder.activations(inputs, lambda depth, hidden: layers[depth](hidden))
            units = [span.units(each) for span, each in zip(spans, activations, strict=True)]
        ridge, grads = min(max(_CAUTION * self._unexplained, _SMALLEST_RIDGE), _LARGEST_RIDGE), []
        self._unexplained = 0.0
        for span, each in zip(spans, units, strict=True):
            fit = Fit(span, each.detach(), ridge)
            grads.append(fit.sharp_grad())
            self._unexplained += fit.unexplained() / len(spans)
        torch.autograd.backward(units, grads)
        self.wanted = torch.cat([layer.wanted for layer in layers], 1)
        gains = torch.stack([layer.gains for layer in layers]).sum(0)
        gains /= gains.norm(dim=1, keepdim=True).clamp_min(1e-15) ** _EVEN
        return (gains + gains.T) * (draft.positions[:, None] != draft.positions)
