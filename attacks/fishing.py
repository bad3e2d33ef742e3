"""Fishing for one record in a batch, after Wen et al. (2022).

Their head silences all classes but one, which isolates little where there are two. This one works whatever
the labels: pairs of steep tanh units cancel except in narrow windows, which a record hits by chance, and
the pairs' weights span many powers of ten, so that the record with the heaviest hit outweighs all others.
"""

import math

import torch
from pydantic import Field

from attacks._head import state_norm, trained_head
from attacks.untangle import Untangle
from fedsim import AttackContext, NotApplicable, Observation, Reconstruction, Tensors, total_norm

# In float32, tanh's derivative is zero beyond this.
_WINDOW = 9.0
_DECADES = 8
# More hits in a batch bring ties, and fewer bring batches without any.
_HITS = 3.5
_FAINT = 3e-3


class Fishing(Untangle):
    """Sets the head so that one record dominates the gradient, and reads it. It is not honest-but-curious."""

    knows_no_records = True
    works_when = "Classification on BERT or RoBERTa, from one local step. It returns one record of a batch."

    # The batch size that the head is set for.
    records: int = Field(8, ge=1)
    # What is known of the whole batch does not say which record was caught.
    knowledge: tuple[()] = ()

    def tamper(self, weights: Tensors, round_number: int) -> Tensors:
        head, generator = trained_head(weights), torch.Generator().manual_seed(round_number)
        if head.activation != "tanh":
            raise NotApplicable("this model's head has no tanh, whose flat ends it needs.")
        hidden, bias, output = (
            weights[name]
            for name in (f"{head.hidden}.weight", f"{head.hidden}.bias", f"{head.output}.weight")
        )
        pairs = len(hidden) // 2
        # A hit counts half of the time: when it pushes the logit away from the record's label.
        steepness = _WINDOW / math.sqrt(2 * math.pi) * self.records * pairs / _HITS
        rows = torch.randn(pairs, hidden.shape[1], generator=generator) * steepness / state_norm(weights)
        sizes = torch.logspace(0, _DECADES, pairs) * (-1) ** torch.arange(pairs)
        output.zero_()
        for offset, sign in enumerate((1, -1)):
            units = slice(offset, 2 * pairs, 2)
            hidden[units], bias[units], output[0, units] = rows, sign / 2, sign * sizes
        return weights

    def reconstruct(self, observation: Observation, context: AttackContext) -> Reconstruction:
        view = observation.view()
        scale = total_norm(view.update) or 1.0
        update = {name: tensor / scale for name, tensor in view.update.items()}
        for name, table in update.items():
            if view.family.is_embedding_table(name):
                # Rows that only the runners-up touched.
                table *= table.norm(dim=1, keepdim=True) > _FAINT * table.norm(dim=1).max()
        view = view.replace(update=update, noise={name: value / scale for name, value in view.noise.items()})
        return self.read(observation.holding(1), view, context)
