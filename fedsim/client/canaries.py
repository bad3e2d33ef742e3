"""Gradient canaries (Nasr et al., 2023): the records that a private step has most trouble hiding.

Each has a huge gradient on a weight of its own, which no record touches. A step on the model and a step on
those weights are together one step of DP-SGD on both. So the claimed epsilon must cover the canaries, and
they change neither the model, nor the reply, nor the account.
"""

import math

import torch

from fedsim.base.seeds import derive_seed, secure_rng, seeded, torch_generator
from fedsim.models import Model
from fedsim.store.canaries import CanaryEvidence, CanaryTally
from fedsim.training.batches import Batch, draw_batches
from fedsim.training.settings import Training

# Far above any clipping norm.
_GRADIENT = 1e6
# The score is the likelihood ratio for a canary that stands this many deviations above the noise.
_SHIFT = 2.0
# By default, so many that about half of `_DRAWN` are included and reach a batch, but at most `_MOST`.
_DRAWN, _MOST = 1000, 20_000


class _Weights(torch.nn.Module):
    device = torch.device("cpu")

    def __init__(self, count: int) -> None:
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(torch.zeros(count, 1), freeze=False)


class _Canaries(Batch):
    def _losses(self, model: Model) -> torch.Tensor:
        return _GRADIENT * model.get_submodule("table")(self.ids).squeeze(2)


def default_count(records: int, training: Training, rounds: int) -> int:
    drawn = 1 - (1 - _rate(records, training)) ** (training.steps * rounds)
    return min(_MOST, round(_DRAWN / drawn))


def plant(count: int, seed: int) -> CanaryEvidence:
    included = torch.from_numpy(secure_rng(seed, "coins").random(count) < 0.5)
    return CanaryEvidence(included, torch.zeros(count), CanaryTally())


def train_round(
    evidence: CanaryEvidence,
    training: Training,
    records: int,
    round_number: int,
    seed: int,
    records_each: int = 1,
) -> None:
    """Take a round's steps with the defense's own gradient function, and add what they show to `evidence`.

    With several `records_each`, a canary is a person, who stands out more if their records are clipped apart.
    """
    assert training.gradient
    included, scores, tally = evidence
    count, rate = len(included), _rate(records, training)
    weights, generator = _Weights(count), torch_generator(derive_seed(seed, "gradient", round_number))
    # The client's sampler, at the client's rate.
    copies = math.ceil(count / records)
    scaled = training.replace(batch_size=training.batch_size * copies)
    with seeded(derive_seed(seed, "global", round_number)):
        for drawn in draw_batches(records * copies, scaled, round_number, seed):
            present = included & torch.isin(torch.arange(count), torch.tensor(drawn, dtype=torch.long))
            ids = present.nonzero()
            rows = ids.repeat(records_each, 1)
            persons = tuple(map(str, rows.flatten().tolist()))
            batch = _Canaries(rows, torch.ones_like(rows), torch.zeros_like(rows), persons=persons)
            weights.zero_grad()
            training.gradient(weights, batch, generator)
            found = weights.table.weight.grad
            gradient = (torch.zeros(count) if found is None else found.flatten()).double()
            scores += _log_likelihood_ratio(gradient, rate)
            tally.missed *= 1 - rate
            tally.hits, tally.blanks = tally.hits + len(ids), tally.blanks + count - len(ids)
            tally.signal += float(gradient[present].sum())
            tally.noise += float(gradient[~present].square().sum())
    tally.round = round_number


def _rate(records: int, training: Training) -> float:
    return min(1.0, training.batch_size / records)


def _log_likelihood_ratio(gradient: torch.Tensor, rate: float) -> torch.Tensor:
    """The test knows neither the coins nor the batch, and takes the noise's size from the gradient."""
    standard = (gradient / gradient.std()).nan_to_num()
    if_drawn = math.log(rate) + _SHIFT * standard - _SHIFT**2 / 2
    return torch.logaddexp(if_drawn, gradient.new_tensor(1 - rate).log())
