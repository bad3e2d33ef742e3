"""What the word embeddings' rows tell: which tokens were there, at which step, and with which gradient."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from attacks._engine.tied import is_masked_lm, masked_tokens
from attacks._engine.tokens import leaked_tokens
from attacks.confirm.gradients import TINY, Factors
from attacks.confirm.whitening import root
from fedsim import Candidate, View

_DAMPING = 0.1
_MOST_ROWS = 4096
# What a token that no other text holds is taken to have been counted.
_UNSEEN_COUNT = 0.5
# Tried where the number of records is not known.
_RECORD_COUNTS = [2**power for power in range(24)]
_BEST_RECALL = 0.9
# The spread of a row's entries, and the gap between two rows, as shares of their size.
_SAME_SIZE = 0.04
_OTHER_STEP = 3.0


class Vocabulary:
    """`text` shows how common each token is, and `records` is how many went into the update, if known."""

    def __init__(
        self, view: View, text: Sequence[Candidate], records: int | None, device: torch.device
    ) -> None:
        table = view.update[view.family.word_table]
        table = table / table.abs().max().clamp_min(TINY)
        found = leaked_tokens(view.replace(update={view.family.word_table: table}), adaptive=True)
        assert found
        self._present = torch.zeros(len(table), dtype=torch.bool).index_fill_(0, found.indices, True)
        self._present[masked_tokens(view, len(table))] = True
        # A masked token that the model guessed may not show.
        self._complete = found.complete and not view.known and not view.noise and not is_masked_lm(view)
        self._complete &= not view.inexact_candidates
        # Every record has the first token. Where that does not show, only some rows were trained.
        self._complete &= bool(self._present[text[0].ids[0]])
        counts = torch.tensor([token for record in text for token in set(record.ids)]).bincount(
            minlength=len(table)
        )
        self._rarity = (1 / counts.clamp_min(1)).to(device)
        # The chance that another record of the update holds the token, with Gamma-distributed rates.
        rates = (counts - 1).clamp_min(0) + _UNSEEN_COUNT

        def chance(records: float) -> torch.Tensor:
            return 1 - (len(text) / (len(text) + records)) ** rates

        def misfit(records: float) -> float:
            return abs(float((chance(records) - self._present.float())[counts > 0].sum()))

        self._chance = chance(records or min(_RECORD_COUNTS, key=misfit))
        recall = float(self._present[counts > 0].sum() / self._chance[counts > 0].sum())
        self._recall = 1.0 if self._complete else min(recall, _BEST_RECALL)

        self._rows = F.normalize(table, eps=TINY).to(device)
        used = self._rows[found.indices[:_MOST_ROWS].to(device)]
        factor = root(used.T @ used, _DAMPING + table.shape[1] / max(1, len(used)) / 10)
        self._whitener = torch.linalg.inv(factor).T

        sizes = table[found.indices].abs()
        middle = sizes.median(1).values
        spread = (sizes - sizes.mean(1, keepdim=True)).square().mean(1).sqrt()
        alike = (spread < _SAME_SIZE * middle) & (view.training.steps > 1)
        self._stamps = dict(zip(found.indices[alike].tolist(), middle[alike].log().tolist(), strict=True))
        self._all_stamps = middle[alike].log()

    def rules_out(self, record: Candidate) -> bool:
        return self._complete and not bool(self._present[record.ids].all())

    def presence(self, record: Candidate) -> float:
        """The log-likelihood ratio of which of its tokens show. Where all must, a missing one counts -1."""
        ids = sorted(set(record.ids))
        chance, recall = self._chance[ids], self._recall
        if self.rules_out(record):
            return -float((~self._present[ids]).sum())
        return float(
            torch.where(self._present[ids], 1 / chance, (1 - recall) / (1 - recall * chance)).log().sum()
        )

    def timing(self, record: Candidate) -> float:
        """The log-likelihood ratio of its rare tokens' steps, which must all be the same.

        Adam moves all entries of a row that one step alone touched equally far, and how far tells the step.
        """
        stamps = torch.tensor([self._stamps[each] for each in set(record.ids) if each in self._stamps])
        if len(stamps) < 2:
            return 0.0
        agreeing, best = ((stamps[:, None] - stamps).abs() < _SAME_SIZE).sum(1).max(0)
        chance = float(((self._all_stamps - stamps[best]).abs() < _SAME_SIZE).float().mean())
        return -math.log(chance) * (int(agreeing) - 1) - _OTHER_STEP * (len(stamps) - int(agreeing))

    @torch.autocast("cpu", enabled=False)
    def match(self, words: Factors, by_rarity: bool) -> torch.Tensor:
        """Each token's whitened gradient against its row, in standard deviations. Rare ones are purest."""
        ids, output_gradients = words
        rows, output_gradients = (
            F.normalize(vectors @ self._whitener, dim=-1) for vectors in (self._rows[ids], output_gradients)
        )
        weights = output_gradients.any(-1) * (self._rarity[ids] if by_rarity else 1.0)
        return ((rows * output_gradients).sum(-1) * F.normalize(weights)).sum(1) * rows.shape[-1] ** 0.5
