"""Which of some records an update was trained on. docs/confirm.md gives the method and its figures."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from attacks._engine.tokens import leaked_tokens
from attacks.confirm.gradients import batches, factors, squared_norms
from fedsim import AttackContext, MembershipAttack, NotApplicable, Observation, Reconstruction
from fedsim.base.tensors import total_norm
from fedsim.data.tasks import find_task

_MISSING_TOKEN = 100.0


class Confirm(MembershipAttack):
    """Matches each candidate's gradient with the update, after whitening both."""

    knows_no_records = True
    works_when = "The candidates are the records word for word. Any number of steps and any tuning will do."

    def reconstruct(self, observation: Observation, context: AttackContext) -> Reconstruction:
        return self.reconstruct_many([observation], context)[0]

    def reconstruct_many(
        self, observations: Sequence[Observation], context: AttackContext
    ) -> list[Reconstruction]:
        first = observations[0]
        if not first.candidates:
            raise NotApplicable("there are no candidates to confirm.")
        sizes = [len(first.candidates), *map(len, first.lineups)]
        found, total = [], torch.zeros(())
        for done, observation in enumerate(observations, 1):
            total = total + _score(observation, context.device)
            scores, loss_drop, cosine = total[:, : sizes[0]].tolist()
            lineups = [each.tolist() for each in total[0].split(sizes)[1:]]
            baselines = {"loss_drop": loss_drop, "cosine": cosine}
            found.append(Reconstruction(scores=scores, baselines=baselines, lineup_scores=lineups))
            context.progress(done, len(observations))
        return found


def _inverse_root(covariance: torch.Tensor, damping: float) -> torch.Tensor:
    values, vectors = torch.linalg.eigh(covariance / covariance.trace().clamp_min(1e-30))
    return (vectors * (values.clamp_min(0) + damping / len(values)).rsqrt()) @ vectors.T


def _flattened(matrix: torch.Tensor) -> torch.Tensor:
    """Keeps the few steps and records with large gradients from drowning the rest."""
    if len(matrix) < matrix.shape[1]:
        return _flattened(matrix.T).T
    return matrix @ _inverse_root(matrix.T @ matrix, 1e-2)


def _score(observation: Observation, device: torch.device) -> torch.Tensor:
    view, training, model = observation.view(), observation.training, observation.model().to(device)
    per_token = find_task(observation.task).per_token
    records = [*observation.candidates, *(each for lineup in observation.lineups for each in lineup)]
    records, reference = (
        [replace(each, labels=each.labels or [0] * (len(each.ids) if per_token else 1)) for each in side]
        for side in (records, [*observation.reference, *observation.candidates][:400])
    )
    norm = total_norm(view.update) or 1.0
    layers = {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear)
        and f"{name}.weight" in view.update
        and not view.family.is_in_head(name)
    }
    model.requires_grad_(False)
    update = {name: view.update[name].to(device) / norm for name in layers}
    scores = torch.zeros(3, len(records))

    def move(share: float) -> None:
        for name, gradient in view.update.items():
            model.get_parameter(name).add_(gradient.to(device), alpha=-share * training.lr * training.steps)

    for sign, share in ((1, 1.0), (-1, -0.2 if training.steps > 1 else -1.0)):
        for places, batch in batches(records, model):
            scores[1, places] += sign * batch.record_losses(model).clamp_min(1e-12).log().cpu()
        move(share)
    sums: dict[str, list[torch.Tensor]] = {}
    for _, batch in batches(reference, model):
        for name, (inputs, slopes) in factors(model, batch, layers).items():
            sides = inputs.flatten(0, 1), torch.nn.functional.normalize(slopes.flatten(0, 1), eps=1e-20)
            sums[name] = [sums.get(name, (0, 0))[at] + side.T @ side for at, side in enumerate(sides)]
    damping = 1.0 if view.noise else 1e-3
    white = {name: [_inverse_root(side, damping) for side in sides] for name, sides in sums.items()}
    whitened = {name: _flattened(out @ update[name] @ into) for name, (into, out) in white.items()}
    for places, batch in batches(records, model):
        for name, (inputs, slopes) in factors(model, batch, layers).items():
            into, out = white[name]
            for row, matrix, a, g in (
                (2, update[name], inputs, slopes),
                (0, whitened[name], inputs @ into, slopes @ out),
            ):
                size = (squared_norms(a, g).sqrt() * matrix.norm()).clamp_min(1e-30)
                scores[row, places] += (((a @ matrix.T) * g).sum((1, 2)) / size).cpu()
    rows = leaked_tokens(view, adaptive=True)
    if rows and rows.complete:
        seen = set(rows.indices.tolist())
        scores[0] -= _MISSING_TOKEN * torch.tensor([not seen.issuperset(each.ids) for each in records])
    return scores.nan_to_num(0, 0, 0)
