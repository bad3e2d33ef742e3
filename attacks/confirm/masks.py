"""Guesses at the masks under which a record was trained on. The server never learns the true ones."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from attacks._engine.tied import masked_tokens
from fedsim import Batch, Candidate, Observation, View

# Without evidence, more masks are likelier to meet the true ones.
_BLIND_SHARE = 0.25
# The share of a rare token's labels that show.
_RECALL = 0.8


class Masks:
    """`text` shows how common each token is."""

    def __init__(self, observation: Observation, view: View, text: Sequence[Candidate]) -> None:
        self._mask, size = observation.tokenizer.mask_token_id, observation.model_config.vocab_size
        counts = torch.tensor([token for record in text for token in record.ids]).bincount(minlength=size)
        elsewhere = (counts - 0.5).clamp_min(0.5) * observation.records / len(text)
        share = observation.objective.masked_share
        never = torch.exp(-share * elsewhere)
        shown = masked_tokens(view, size)
        self._chance = share * (1 - _RECALL * never)
        self._chance[shown] = share / (1 - (1 - share) * never[shown])
        if not len(shown):
            self._chance.fill_(_BLIND_SHARE)

    def on(self, records: Sequence[Candidate]) -> list[Candidate]:
        """A new draw, from torch's global generator."""
        return [self._masked(record) for record in records]

    def _masked(self, record: Candidate) -> Candidate:
        ids = torch.tensor(record.ids)
        margins = self._chance[ids] - torch.rand(len(ids))
        margins[[0, -1]] = -torch.inf
        chosen = (margins > 0) | (margins == margins.max())
        return replace(
            record,
            ids=ids.masked_fill(chosen, self._mask).tolist(),
            labels=ids.where(chosen, Batch.IGNORED).tolist(),
        )
