"""Against `private_head`: a regression of the head's change on the records' clipped gradients.

In the defense's own coordinates, a change of the head is a sum of its members' clipped gradients along the
way, plus noise of one size. So each candidate's coefficient in that sum is estimated, given all the others.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from attacks._engine.spectra import eigh
from attacks.confirm.evidence import Findings
from attacks.confirm.labels import with_any_labels
from fedsim import Batch, Candidate, Contributions, Model, Observation, View

# Where along a change the gradients are taken. Their direction turns fastest at its start.
_SHARES = (0.05, 0.3, 0.6, 0.9)
# The noise's variances that are tried, over that of a coefficient times a typical gradient's energy.
_RIDGES = torch.logspace(-3, 3, 49, dtype=torch.float64)
_RECORDS_AT_ONCE, _TINY = 16, 1e-12


class _Stretch(NamedTuple):
    start: torch.Tensor
    # How far the head went, and the client's mean update in a round.
    way: torch.Tensor
    update: torch.Tensor
    rounds: int


def trained_itself(view: View, observation: Observation) -> bool:
    """The control keeps the head, and gives it a plain step."""
    is_private = observation.observer == "released" or "noise_multiplier" in observation.training.published
    return view.contributions is not None and is_private


@torch.no_grad()
def regress_head(observations: Sequence[Observation], view: View, device: torch.device) -> Findings:
    """On one round, or on a training's stretches together."""
    first = observations[0]
    count, known = len(first.candidates), len(first.candidates) + len(first.reference)
    records = [*first.candidates, *first.reference, *itertools.chain(*first.lineups)]
    model = first.model().to(device)
    assert view.contributions
    contributions = view.contributions(model, Batch.of(_labelled(records, observations[-1], model), model))
    stretches = list(_stretches(observations, contributions))

    kernel, along, energy = (torch.zeros(shape).double() for shape in ((len(records),) * 2, len(records), ()))
    for start, way, update, rounds in stretches:
        gradients = contributions.at(start + _SHARES[0] * way)
        for share in _SHARES[1:]:
            gradients += contributions.at(start + share * way)
        # A mean of more rounds has less noise.
        kernel += rounds * (gradients @ gradients.T).cpu()
        along += rounds * (gradients @ update).cpu()
        energy += rounds * update.square().sum().cpu()
    entries = len(stretches) * len(stretches[0].update)
    mean, excess = coefficients(kernel[:known, :known], along[:known], energy, entries)

    # Where noise is slight, the first steps leave the clearest trace, and their gradients are known exactly.
    first_gradients = contributions.at(stretches[0].start)[:known].double()
    total = torch.stack([each.rounds * each.update for each in stretches]).sum(0).double()
    first_kernel, first_along = (first_gradients @ first_gradients.T).cpu(), (first_gradients @ total).cpu()
    _, at_first = coefficients(first_kernel, first_along, (total @ total).cpu(), len(total))
    scores = (_standardised(excess) + _standardised(at_first)) / 2**0.5

    lengths = kernel.diagonal().sqrt().clamp_min(_TINY)
    unexplained = along[known:] - kernel[known:, :known] @ (mean + excess)
    ends = (stretches[0].start, stretches[-1].start + stretches[-1].way)
    before, after = (contributions.losses(point)[:count].clamp_min(_TINY).log().cpu() for point in ends)
    return Findings(
        scores=scores[:count].float(),
        loss_drop=before - after,
        cosine=(along / lengths)[:count].float(),
        lineups=(unexplained / lengths[known:] / (energy / entries).sqrt().clamp_min(_TINY)).float(),
    )


def _standardised(excess: torch.Tensor) -> torch.Tensor:
    return excess / excess.square().mean().sqrt().clamp_min(_TINY)


def coefficients(
    kernel: torch.Tensor, along: torch.Tensor, energy: torch.Tensor, entries: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean coefficient of some gradients in an update, and how far above it each is likely to lie.

    `kernel` has their products with each other, and `along` those with the update, which has this `energy`
    in so many `entries`. The ridge is the one under which the update is likeliest.
    """
    values, vectors = eigh(kernel)
    values = values.clamp_min(0)
    ridges = _RIDGES[:, None] * values.mean().clamp_min(_TINY)
    seen, ones, spreads = vectors.T @ along, vectors.sum(0), values + ridges
    # Each is a product under the inverse of the update's covariance, by Woodbury's identity.
    mean_with_mean = (ones**2 * values * ridges / spreads).sum(1).clamp_min(_TINY)
    mean_with_update = (ones * seen * ridges / spreads).sum(1)
    left = energy - (seen**2 / spreads).sum(1) - mean_with_update**2 / mean_with_mean
    best = (entries * left.clamp_min(_TINY).log() + (spreads / ridges).log().sum(1)).argmin()
    mean = mean_with_update[best] / mean_with_mean[best]
    return mean, vectors @ ((seen - mean * values * ones) / spreads[best])


def _stretches(observations: Sequence[Observation], contributions: Contributions) -> Iterator[_Stretch]:
    starts = [contributions.point(each.weights()) for each in observations]
    for observation, start, following in itertools.zip_longest(observations, starts, starts[1:]):
        update = -contributions.point(observation.view().update)
        # A released model's one change stands for all its rounds.
        rounds = 1 if observation.observer == "released" else max(1, len(observation.rounds))
        yield _Stretch(
            start, update if following is None or rounds == 1 else following - start, update, rounds
        )


def _labelled(records: Sequence[Candidate], last: Observation, model: Model) -> list[Candidate]:
    """A record without labels gets those that the newest head predicts."""
    found = [each if each.labels is not None else with_any_labels(each, last) for each in records]
    unknown = [place for place, each in enumerate(records) if each.labels is None]
    model.load_state_dict(last.reply() if last.training.upload == "weights" else last.weights(), strict=False)
    for start in range(0, len(unknown), _RECORDS_AT_ONCE):
        places = unknown[start : start + _RECORDS_AT_ONCE]
        batch = Batch.of([found[place] for place in places], model)
        predicted = last.objective.predict(batch.logits(model)).where(
            batch.labels != Batch.IGNORED, Batch.IGNORED
        )
        for place, row in zip(places, predicted.tolist(), strict=True):
            found[place] = replace(found[place], labels=row[: len(found[place].labels or ())])
    return found
