"""Where no matrix of the encoder trains, as with biases, IA3 or a prompt: each record's gradient, whole."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch.linalg import solve_triangular

from attacks.confirm.gradients import TINY, trained_layers
from attacks.confirm.path import unit
from attacks.confirm.whitening import noise_to_signal, root
from fedsim import Batch, Candidate, Model, View

# Shares of the mean size of an entry, and of the mean eigenvalue.
_DAMPING, _ROW_DAMPING = 0.01, 0.1


def trained_vectors(model: Model, view: View) -> list[str]:
    """No names where the encoder's matrices train, which tell far more."""
    family, matrices = view.family, trained_layers(model, view.update, view.family.linear_layers)
    if not all(family.is_in_head(name) or not family.is_in_encoder(name) for name in matrices):
        return []
    return [
        name
        for name, tensor in view.update.items()
        if family.is_in_adapter(name) or (family.is_in_encoder(name) and tensor.dim() == 1)
        if name not in matrices and tensor.any() and not family.has_no_gradient(name)
    ]


def record_gradients(model: Model, batch: Batch, names: Sequence[str]) -> torch.Tensor:
    """A row for each record, with the tensors' gradients one after the other."""
    tensors = [model.get_parameter(name).requires_grad_() for name in names]
    try:
        losses = (batch[[row]].loss(model) for row in range(len(batch)))
        gradients = (torch.autograd.grad(loss, tensors, materialize_grads=True) for loss in losses)
        return torch.stack([torch.cat([each.flatten() for each in own]) for own in gradients])
    finally:
        for tensor in tensors:
            tensor.requires_grad_(False)


class Vectors:
    """Matches records with the update, where each entry of their gradients has the same spread."""

    def __init__(self, model: Model, view: View, names: Sequence[str]) -> None:
        self._model, self._names, self._noise = model, names, noise_to_signal(view)
        self._shapes = [view.update[name].shape for name in names]
        self._has_rows = [not view.family.is_in_encoder(name) for name in names]
        self._update = unit(torch.cat([view.update[name].flatten() for name in names])).to(model.device)
        # As a `Filter`'s.
        self.weight = (len(self._update) / (1 + self._noise)) ** 0.5

    def match(self, records: Sequence[Candidate]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Their scores, whitened gradients of length 1, and plain cosines.

        The records themselves show how to whiten.
        """
        rows = self._update.new_empty(len(records), len(self._update))
        for row, record in zip(rows, records, strict=True):
            row.copy_(unit(record_gradients(self._model, Batch.of([record], self._model), self._names)[0]))
        with torch.autocast("cpu", enabled=False):
            cosine = rows @ self._update / len(self._update)
            update = self._whiten(rows)
            F.normalize(rows, out=rows)
            return (rows @ update).cpu(), rows, cosine.cpu()

    def _whiten(self, rows: torch.Tensor) -> torch.Tensor:
        """Changes `rows`, and returns the update that goes with them."""
        spread = rows.norm(dim=0)
        spread += (_DAMPING + self._noise**0.5) * spread.mean() + TINY
        rows /= spread
        update = self._update / (spread if _grows_with(self._update, spread) else 1)
        sizes = [shape.numel() for shape in self._shapes]
        for shape, has_rows, own, target in zip(
            self._shapes, self._has_rows, rows.split(sizes, 1), update.split(sizes), strict=True
        ):
            if has_rows:
                # A prefix holds a key and a value for each layer.
                width = min(shape[-1], self._model.config.hidden_size)
                blocks = own.unflatten(1, shape).split(width, -1), target.view(shape).split(width, -1)
                for block, wanted in zip(*blocks, strict=True):
                    self._whiten_rows(block, wanted)
        return unit(update)

    def _whiten_rows(self, block: torch.Tensor, wanted: torch.Tensor) -> None:
        """Virtual tokens have like gradients, so there are enough of them for a covariance on each side."""
        for gradients, update in ((block, wanted), (block.mT, wanted.mT)):
            flat = gradients.flatten(0, 1)
            factor = root(flat.T @ flat, _ROW_DAMPING + self._noise**0.5).T
            whitener = solve_triangular(factor, torch.eye(len(factor)).to(factor), upper=True)
            white = gradients @ whitener
            scale = gradients.norm() / white.norm().clamp_min(TINY)
            gradients.copy_(white.mul_(scale))
            update.copy_(update @ whitener * scale)


def _grows_with(update: torch.Tensor, spread: torch.Tensor) -> bool:
    """Whether the update's entries are in proportion to the gradients', which Adam and signs undo."""
    sizes, spreads = (each[update != 0].abs().log() for each in (update, spread))
    spreads = spreads - spreads.mean()
    return bool(spreads @ sizes > spreads @ spreads / 2)
