"""Where noise drowns an update: one regression of all its rounds on all the candidates' gradients.

The noise is the same in every direction, so there is nothing to whiten. What remains to take away is what a
record shares with the others.
"""

import functools
from collections.abc import Iterator, Sequence

import torch

from attacks._engine.matmul import product
from attacks._engine.spectra import eigh
from attacks.confirm.evidence import Findings
from attacks.confirm.gradients import TINY, Factors, batches, factors, trained_layers
from attacks.confirm.path import Path
from attacks.confirm.roster import Roster
from attacks.confirm.session import Session
from attacks.confirm.updates import Update, Updates, likeness
from attacks.confirm.vectors import record_gradients, trained_vectors
from fedsim import Batch, Candidate, Tensors

# From this cosine between gradients at both ends of a training, those at its middle have 0.95 with either.
_ALIKE = 0.8
# Gradients are folded to this length, which keeps the cosine of any two to 0.004.
_SKETCH = 1 << 16
# The coefficients' variances that are tried, in units of the noise along a typical gradient.
_VARIANCES = torch.logspace(-3, 4, 57, dtype=torch.float64)
# What dropout changes in so many gradients is regressed on too, with coefficients of this relative size.
_DROPOUT_DRAWS, _DROPOUT_WEIGHT = 200, 0.45


def regress(updates: Updates, session: Session) -> Findings:
    parts: list[Tensors] = []
    for update in _fewest(updates, session):
        session.progress(update.observation, 0.1)
        compute = functools.partial(_products, update, session.device)
        parts.append(session.kept(update.observation, "products", compute))
        if not update.is_last and not session.goes_on():
            break

    def total(name: str) -> torch.Tensor:
        # One stretch may settle a label that another leaves in doubt.
        return torch.stack(torch.broadcast_tensors(*(each[name].double() for each in parts))).sum(0)

    along, kernels = total("along"), total("kernels")
    count = len(updates.observations[0].candidates)
    scores = torch.stack(
        [posterior(*version, count) for version in zip(along, kernels, strict=True)]
    ).logsumexp(0)
    cosine = (along[0] / kernels[0].diagonal().sqrt().clamp_min(TINY))[:count]
    lineups = total("lineups") / total("lineup_energies").sqrt().clamp_min(TINY)
    return Findings(scores.float(), total("loss").float(), cosine.float(), lineups.float())


def _fewest(updates: Updates, session: Session) -> Iterator[Update]:
    """Where the weights hardly moved, one pass of gradients serves all rounds."""
    if len(updates.observations) > 1:
        whole = updates.as_one()
        with session.seeded(whole.observation, "probe"):
            path = whole.path(session.device)
            roster = Roster(whole, path)
            is_enough = likeness(path, roster.as_given(roster.sample)) > _ALIKE
        del path, roster
        if is_enough:
            yield whole
            return
        del whole
    yield from updates.each()


def posterior(along: torch.Tensor, kernel: torch.Tensor, count: int) -> torch.Tensor:
    """How far each of the first `count` coefficients probably lies above their mean, at a typical size of 1.

    `along` has the gradients' products with the update, and `kernel` those with each other, under noise of
    variance 1. The coefficients' mean and variance are those under which the update is likeliest, so the
    ridge follows the noise, whatever the update's scale and however many other records it holds.
    """
    scale = kernel.diagonal().mean().clamp_min(TINY)
    values, vectors = eigh(kernel / scale)
    values = values.clamp_min(1e-6)
    seen, ones = vectors.T @ along / scale.sqrt(), vectors[:count].sum(0)
    spreads = 1 + _VARIANCES[:, None] * values
    means = ((seen * ones / spreads).sum(1) / (values * ones**2 / spreads).sum(1)).clamp_min(0)
    left = seen - means[:, None] * values * ones
    best = (left**2 / values / spreads + spreads.log()).sum(1).argmin()
    return vectors[:count] @ (left[best] / spreads[best]) / (values / spreads[best]).mean().sqrt()


def _products(update: Update, device: torch.device) -> Tensors:
    path = update.path(device)
    roster = Roster(update, path)
    roster.read_labels(update.view.update)
    folding, point = _Folding(update, path), update.middle
    versions = [version[: roster.count] for version in roster.versions]
    with path.at(point):
        columns = [folding.of(roster.as_given(version)) for version in versions]
        lineups, of_lineups = folding.of(roster.as_given(roster.in_lineups))
    if update.observation.training.dropout != 0:
        # Dropout adds noise of its own, most of it in the few directions that all records share.
        with path.at(point._replace(dropout=True)):
            dropped = folding.of(roster.as_given(versions[0][:_DROPOUT_DRAWS]))
        changes = [
            (new - old[: len(new)]) * _DROPOUT_WEIGHT for new, old in zip(dropped, columns[0], strict=True)
        ]
        columns = [
            (torch.cat([along, changes[0]]), torch.cat([sketches, changes[1]])) for along, sketches in columns
        ]
    return {
        "along": torch.stack([along for along, _ in columns]),
        "kernels": torch.cat([product(each[None], each.T[None]).cpu() for _, each in columns]),
        "lineups": lineups,
        "lineup_energies": of_lineups.square().sum(1).cpu(),
        "loss": roster.loss_drop(),
    }


class _Folding:
    """Each record's gradient, in units of the noise: its product with the update, and a count sketch."""

    def __init__(self, update: Update, path: Path) -> None:
        view, self._model = update.view, path.model
        self._clipped = view.unknown_record_scales
        self._vectors = trained_vectors(path.model, view)
        matrices = {name: each for name, each in view.update.items() if name not in self._vectors}
        self._layers = trained_layers(path.model, matrices, (*view.family.linear_layers, torch.nn.Embedding))
        self._targets, self._signs, self._places = {}, {}, {}
        for name in (*self._layers, *self._vectors):
            tensor = view.family.as_linear(name, view.update[name]).contiguous().to(path.model.device)
            shape = (
                view.family.as_linear(name, view.noise_shape(name)).to(tensor) if view.noise_shape else 1.0
            )
            # A tensor without noise of its own still holds other records.
            deviation = (view.noise.get(name) or float(tensor.square().mean().sqrt().clamp_min(TINY))) * shape
            self._targets[name] = tensor / deviation / deviation
            self._signs[name] = torch.empty_like(tensor).bernoulli_().mul_(2).sub_(1).div_(deviation)
            if isinstance(self._layers.get(name), torch.nn.Embedding):
                self._places[name] = torch.randint(_SKETCH // tensor.shape[1], (len(tensor),))
            else:
                lengths = map(len, tensor.flatten().split(_SKETCH))
                self._places[name] = torch.cat([torch.randint(_SKETCH - each + 1, (1,)) for each in lengths])
        self._length = max((float(each.abs().mean()) for each in self._signs.values()), default=1.0)

    def of(self, records: Sequence[Candidate]) -> tuple[torch.Tensor, torch.Tensor]:
        device = self._model.device
        along, sketches = torch.zeros(len(records)), torch.zeros(len(records), _SKETCH, device=device)
        for places, batch in batches(records, self._model) if self._targets else ():
            sketch, products = sketches.new_zeros(len(batch), _SKETCH), sketches.new_zeros(len(batch))
            rescaled = self._clipped and not self._vectors
            layers = factors(self._model, batch, self._layers, rescaled) if self._layers else {}
            for name, layer in layers.items():
                add = self._add_linear if layer.inputs.is_floating_point() else self._add_rows
                products += add(name, layer, sketch)
            if self._vectors:
                sizes = [self._targets[name].numel() for name in self._vectors]
                whole = record_gradients(self._model, batch, self._vectors).split(sizes, 1)
                for name, gradients in zip(self._vectors, whole, strict=True):
                    products += self._add_whole(name, gradients, sketch)
            weights = self._weights(batch, sketch)
            along[places], sketches[places] = (products * weights).cpu(), sketch * weights[:, None]
        return along, sketches

    def _weights(self, batch: Batch, sketch: torch.Tensor) -> torch.Tensor:
        """Clipping gives every record one length. Otherwise a batch's loss is the mean over its labels."""
        if self._clipped:
            return self._length / sketch.norm(dim=1).clamp_min(1e-12)
        return (batch.labels != Batch.IGNORED).sum(1).float()

    @torch.autocast("cpu", enabled=False)
    def _add_linear(self, name: str, layer: Factors, sketch: torch.Tensor) -> torch.Tensor:
        gradients = (layer.output_gradients.mT @ layer.inputs.to(layer.output_gradients)).flatten(1).float()
        return self._add_whole(name, gradients, sketch)

    @torch.autocast("cpu", enabled=False)
    def _add_whole(self, name: str, gradients: torch.Tensor, sketch: torch.Tensor) -> torch.Tensor:
        pieces = gradients.split(_SKETCH, 1), self._signs[name].flatten().split(_SKETCH)
        for piece, signs, start in zip(*pieces, self._places[name].tolist(), strict=True):
            sketch[:, start : start + len(signs)].addcmul_(piece, signs)
        return gradients @ self._targets[name].flatten()

    def _add_rows(self, name: str, layer: Factors, sketch: torch.Tensor) -> torch.Tensor:
        ids, rows = layer.inputs, layer.output_gradients.float()
        width = rows.shape[-1]
        columns = self._places[name].to(ids)[ids][..., None] * width + torch.arange(width).to(ids)
        sketch.scatter_add_(1, columns.flatten(1), (rows * self._signs[name][ids]).flatten(1))
        return (rows * self._targets[name][ids]).sum((1, 2))
