"""How well a draft's records, taken as they stand, explain the spans."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from attacks.untangle.draft import Draft
from attacks.untangle.encoder import Encoder
from attacks.untangle.spans import Fit, Span

_RIDGE = 0.01


class Review:
    def __init__(self, encoder: Encoder, spans: Sequence[Span], draft: Draft, ridge: float = _RIDGE) -> None:
        self.encoder, self.spans, self.draft = encoder, spans, draft
        self._log_affinity = draft.same_record().log()
        self._pass = encoder.run(
            encoder.embed(draft.tokens, draft.positions), draft.positions, self._log_affinity
        )
        self.units = [span.units(each) for span, each in zip(spans, self._pass.activations, strict=True)]
        self._pass = replace(self._pass, activations=[])
        self._fits = [Fit(span, units, ridge) for span, units in zip(spans, self.units, strict=True)]
        self.merits = torch.stack([fit.merits() for fit in self._fits]).mean(0)

    @property
    def cost(self) -> float:
        """Generalised cross-validation, so that spare slots do not pay for themselves."""
        slots, width = self._fits[0].units.shape
        return sum(fit.residual for fit in self._fits) / max(1 - slots / width, 0.2) ** 2

    def merits_of(self, tokens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """What each token would earn in its slot, with all other slots as they are."""
        inputs = self.encoder.embed(tokens, self.draft.positions[slots])
        without_self = self._log_affinity.clone().fill_diagonal_(-torch.inf)
        merits, done = [], 0
        for activations in self.encoder.try_out(inputs, without_self, slots, self._pass):
            replaced = slots[done : (done := done + len(activations[0]))]
            by_layer = [
                fit.merits_in_place(fit.span.units(each), replaced)
                for fit, each in zip(self._fits, activations, strict=True)
            ]
            merits.append(torch.stack(by_layer).mean(0))
        return torch.cat(merits)
