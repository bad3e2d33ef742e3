"""How well each record's gradient, at one point of the path, matches the update."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from attacks._engine.matmul import FixedMatrix, product
from attacks.confirm.gradients import TINY, Factors, batches, factors, squared_norms
from attacks.confirm.path import Path
from attacks.confirm.vectors import Vectors, trained_vectors
from attacks.confirm.vocabulary import Vocabulary
from attacks.confirm.whitening import Filter, noise_to_signal
from fedsim import Candidate, View, total_norm

# For the records that are not among the rivals, beside a kernel with a diagonal of 1.
_RIDGE = 0.6
# Whole gradients are nearly parallel, and what tells them apart is faint.
_RIDGE_FOR_VECTORS = 0.02


class Matches(NamedTuple):
    """One entry a record."""

    # In standard deviations, if the layers' noise were independent.
    layers: torch.Tensor
    rows: torch.Tensor
    # The plain one, without whitening.
    cosine: torch.Tensor


class Matcher:
    def __init__(
        self, path: Path, view: View, filters: dict[str, Filter], vocabulary: Vocabulary | None
    ) -> None:
        self._path, self._view, self._model, self._vocabulary = path, view, path.model, vocabulary
        self._matrices = {name: path.fixed(each.matrix) for name, each in filters.items()}
        self._sketches = {
            name: (path.fixed(layer_filter.input_sketch), path.fixed(layer_filter.gradient_sketch))
            for name, layer_filter in filters.items()
        }
        self._dtype = path.quick_dtype
        self._norm = total_norm({name: view.update[name] for name in filters})
        vectors = trained_vectors(path.model, view)
        self._vectors = Vectors(path.model, view, vectors) if vectors else None
        of_vectors = self._vectors.weight if self._vectors else 0.0
        total = math.hypot(of_vectors, *(each.weight for each in filters.values())) or 1.0
        self._vector_weight = of_vectors / total
        ridge = _RIDGE + self._vector_weight**2 * (_RIDGE_FOR_VECTORS - _RIDGE)
        self._ridge = ridge + _RIDGE * noise_to_signal(view) ** 0.5
        self._weights = {name: each.weight / total for name, each in filters.items()}
        self._words = view.family.word_table
        names = [*filters, *([self._words] if vocabulary else [])]
        self._layers = {name: path.model.get_submodule(name.rpartition(".")[0]) for name in names}

    def match(self, records: Sequence[Candidate], rivals: bool, cosine: bool = False) -> Matches:
        """At the point where the model stands. `rivals` explain the update together."""
        found = Matches(*torch.zeros(3, len(records)))
        sketches, order = defaultdict[str, list[torch.Tensor]](list), []
        for places, batch in batches(records, self._model) if self._layers else ():
            layers = factors(self._model, batch, self._layers)
            if self._vocabulary:
                found.rows[places] = self._vocabulary.match(layers.pop(self._words), by_rarity=rivals).cpu()
            order += places
            layers = {
                name: Factors(*(side.to(self._dtype) for side in each)) for name, each in layers.items()
            }
            for name, layer in layers.items():
                scores, sketch = self._whitened(name, layer)
                found.layers[places] += scores.cpu()
                # In a deep model they take more memory than all else.
                sketches[name] += [sketch.bfloat16()] if rivals else []
            if layers and cosine:
                along = torch.stack([_along(self._plain(name), each) for name, each in layers.items()]).sum(0)
                squares = torch.stack([squared_norms(*each) for each in layers.values()]).sum(0)
                found.cosine[places] = (along / squares.sqrt().clamp_min(TINY)).cpu()
            # Or they would stay in memory beside the next batch's.
            del layers
        if self._vectors and records:
            order = order or list(range(len(records)))
            scores, whitened, found.cosine[order] = self._vectors.match([records[place] for place in order])
            found.layers[order] += self._vector_weight * scores
            sketches["vectors"].append(whitened.mul_(self._vector_weight))
        if rivals and sketches:
            kernel = torch.zeros(())
            for parts in sketches.values():
                each = torch.cat(parts).to(torch.promote_types(parts[0].dtype, self._dtype))
                kernel = kernel + product(each[None], each.T[None])[0].float()
            found.layers[order] = explained_away(found.layers[order], kernel.cpu(), self._ridge)
        return found

    def _plain(self, name: str) -> FixedMatrix:
        update = self._view.family.as_linear(name, self._view.update[name]).contiguous()
        return self._path.fixed(update.to(self._model.device) / self._norm)

    def _whitened(self, name: str, layer: Factors) -> tuple[torch.Tensor, torch.Tensor]:
        """The layer's part of each record's score, and of the sketch of its whitened gradient."""
        inputs, output_gradients = (
            matrix.times(side, transposed=False)
            for matrix, side in zip(self._sketches[name], layer, strict=True)
        )
        sketch = (output_gradients.mT @ inputs).flatten(1)
        norm = sketch.float().norm(dim=1)
        scale = torch.where(norm > 0, self._weights[name] / norm, 0)
        return _along(self._matrices[name], layer) * scale, sketch * scale[:, None]


def _along(matrix: FixedMatrix, layer: Factors) -> torch.Tensor:
    """Each record's gradient times the matrix, entry by entry, summed."""
    return (matrix.times(layer.inputs, transposed=True) * layer.output_gradients).sum(-1).float().sum(1)


def explained_away(scores: torch.Tensor, kernel: torch.Tensor, ridge: float) -> torch.Tensor:
    """Ridge regression of the update on all gradients at once: each coefficient over its standard error.

    A record then earns nothing for what it shares with others, such as a template.
    """
    inverse = torch.linalg.inv(kernel.double() + ridge * torch.eye(len(kernel)))
    return (inverse @ scores.double() / inverse.diagonal().sqrt()).float()
