"""How well a draft's records, taken as they stand, explain the spans."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from attacks.untangle.draft import Draft
from attacks.untangle.encoder import TOKENS_AT_ONCE, Encoder
from attacks.untangle.fit import Fit
from attacks.untangle.spans import Span

_RIDGE = 0.005


class Evaluation:
    def __init__(self, encoder: Encoder, spans: Sequence[Span], draft: Draft, ridge: float = _RIDGE) -> None:
        self.encoder, self.spans, self.draft = encoder, spans, draft
        self._pass = encoder.run(draft.tokens, draft.positions, draft.owners)
        self.units = [span.units(layer) for span, layer in zip(spans, self._pass.activations, strict=True)]
        self._pass = replace(self._pass, activations=[])
        self._fits = [Fit(span, units, ridge) for span, units in zip(spans, self.units, strict=True)]
        self.scores = torch.stack([fit.scores() for fit in self._fits]).mean(0)

    @property
    def cost(self) -> float:
        """Generalised cross-validation, so that extra slots do not lower it by overfitting."""
        return sum(fit.residual / fit.free**2 for fit in self._fits)

    def scores_at(self, positions: torch.Tensor) -> torch.Tensor:
        """Each slot's score if the records stood at other positions."""
        draft = self.draft
        activations = self.encoder.run(draft.tokens, positions, draft.owners).activations
        return self._scores_in_place(activations, torch.arange(draft.size, device=positions.device))

    def _scores_in_place(self, activations: Iterable[torch.Tensor], slots: torch.Tensor) -> torch.Tensor:
        by_layer = zip(self._fits, activations, strict=True)
        return torch.stack(
            [fit.scores_in_place(fit.span.units(layer), slots) for fit, layer in by_layer]
        ).mean(0)

    def scores_of(self, tokens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Each token's score in its slot, with all other slots as they are."""
        scores = self.scores.new_empty(len(slots))
        for part in self.draft.owners[slots].argsort(stable=True).split(TOKENS_AT_ONCE):
            scores[part] = self._scores_in_place(
                self.encoder.try_out(tokens[part], slots[part], self._pass), slots[part]
            )
        return scores
