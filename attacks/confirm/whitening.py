"""Filters that silence what all text shares, from the covariances of a gradient's factors (K-FAC)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.linalg import solve_triangular

from attacks._engine.matmul import product
from attacks._engine.spectra import gram_eigh
from attacks.confirm.gradients import TINY, Factors, batches, factors, trained_layers
from attacks.confirm.path import Path, Point, unit
from fedsim import Candidate, View, total_norm

# Shares of the mean eigenvalue. A covariance of few tokens for its width is trusted less.
_DAMPING = 0.01
_DAMPING_FOR_FEW_TOKENS = 0.03
# More layers than these share their memory, and get narrower sketches.
_SKETCH_WIDTH, _SKETCHED_LAYERS = 96, 128
# A's gradient passes through B, which is small and changes fast. So it matches far less well than B's.
_LORA_A_WEIGHT = 0.35
_MOST_NOISE = 1e5
# Times the signal's energy. Beyond it, even the loudest directions start to hold mostly noise.
_NOISE_DOMINATES = 1e4


@dataclass
class Moments:
    inputs: torch.Tensor
    output_gradients: torch.Tensor
    tokens: int = 0
    # The gradients' energy for one entry of the weight.
    energy: float = 0.0

    @classmethod
    def of(cls, weight: torch.Tensor) -> "Moments":
        outputs, inputs = weight.shape
        return cls(weight.new_zeros(inputs, inputs), weight.new_zeros(outputs, outputs))

    @torch.autocast("cpu", enabled=False)
    def add(self, layer: Factors) -> None:
        sizes = layer.output_gradients.float().norm(dim=-1)
        inputs, output_gradients, sizes = (each[sizes > 0].float() for each in (*layer, sizes))
        if not len(sizes):
            return
        self.tokens += len(sizes)
        self.energy += (
            float((sizes * inputs.norm(dim=1)).square().sum()) / inputs.shape[1] / output_gradients.shape[1]
        )
        # Otherwise a few tokens with large gradients would make up the whole covariance.
        output_gradients = output_gradients / sizes[:, None].sqrt()
        for total, rows in ((self.inputs, inputs), (self.output_gradients, output_gradients)):
            total += product(rows.T[None], rows[None])[0]


class Filter(NamedTuple):
    # With the axes (output, input). Its product with a gradient, over that gradient's whitened norm, is about
    # standard normal for a record that has nothing to do with the update.
    matrix: torch.Tensor
    # Each whitens a side and projects it to a few dimensions, which keeps norms and angles roughly.
    input_sketch: torch.Tensor
    gradient_sketch: torch.Tensor
    # How much the layer has to tell.
    weight: float


def layer_filters(
    path: Path, view: View, points: Sequence[Point], text: Sequence[Candidate]
) -> dict[str, Filter]:
    layers = trained_layers(path.model, view.update, view.family.linear_layers)
    moments = {
        name: Moments.of(view.family.as_linear(name, view.update[name]).to(path.model.device))
        for name in layers
    }
    if view.training.dropout != 0 and not any(each.dropout for each in points):
        # Dropout spreads gradients into directions that would otherwise seem to hold nothing.
        points = [*points, points[-1]._replace(dropout=True)]
    # The update is a sum along the path, so the text is spread along it too.
    for number, point in enumerate(points if layers else ()):
        with path.at(point) as model:
            for _, batch in batches(text[number :: len(points)], model):
                for name, layer in factors(model, batch, layers).items():
                    moments[name].add(layer)
    # LoRA's A has no gradient while B is zero.
    sizes = {name: view.update[name].numel() for name in layers if moments[name].energy}
    energy = sum(moments[name].energy * size for name, size in sizes.items()) / max(1, sum(sizes.values()))
    noise, filters = noise_to_signal(view) * energy, {}
    width = round(_SKETCH_WIDTH * (_SKETCHED_LAYERS / max(len(sizes), _SKETCHED_LAYERS)) ** 0.5)
    for name in sizes:
        layer_moments = moments.pop(name)
        update = view.family.as_linear(name, view.update[name]).to(path.model.device)
        filters[name] = layer_filter(update, layer_moments, noise / layer_moments.energy, width)
        if ".lora_A." in name:
            filters[name] = filters[name]._replace(weight=_LORA_A_WEIGHT * filters[name].weight)
    return filters


def noise_to_signal(view: View) -> float:
    """The energy of the noise that the defenses added, over that of the records' gradients."""
    training = view.training
    noise = sum(view.noise.get(name, 0) ** 2 * tensor.numel() for name, tensor in view.update.items())
    if not noise:
        return 0.0
    if clipped_to := training.published.get("max_grad_norm"):
        # Adam hides the scale, but the clipped gradients are of a known length and nearly orthogonal.
        signal = (clipped_to * view.rescaled_by) ** 2 / (training.batch_size * training.steps)
    else:
        # Less two standard errors of the noise's own energy: too little damping harms more than too much.
        entries = sum(tensor.numel() for tensor in view.update.values())
        signal = total_norm(view.update) ** 2 - noise * (1 + 2 * (2 / entries) ** 0.5)
    return noise / max(signal, noise / _MOST_NOISE)


def layer_filter(update: torch.Tensor, moments: Moments, noise: float, width: int = _SKETCH_WIDTH) -> Filter:
    """Under `noise`, as a multiple of the signal's energy, faint directions hold nothing to amplify."""
    damping = _DAMPING + noise**0.5 + noise / _NOISE_DOMINATES**0.5
    into, out = (
        root(side, damping + _DAMPING_FOR_FEW_TOKENS * len(side) / moments.tokens)
        for side in (moments.inputs, moments.output_gradients)
    )
    white = solve_triangular(into.T, solve_triangular(out, unit(update), upper=False), upper=True, left=False)
    white = unit(_flattened(unit(white), _DAMPING + noise))
    matrix = solve_triangular(into, solve_triangular(out.T, white, upper=True), upper=False, left=False)
    weight = (update.numel() / (1 + noise)) ** 0.5
    return Filter(matrix.contiguous(), _sketch(into, len(out), width), _sketch(out, len(into), width), weight)


def root(covariance: torch.Tensor, damping: float) -> torch.Tensor:
    """The Cholesky factor, at a mean eigenvalue of 1 before damping."""
    covariance = covariance / covariance.diagonal().mean().clamp_min(TINY)
    covariance.diagonal().add_(damping)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    return torch.linalg.cholesky(covariance.double()).float() if failed else factor


def _flattened(matrix: torch.Tensor, damping: float) -> torch.Tensor:
    """With its singular values evened out, so that loud steps and records do not drown the others."""
    if len(matrix) < matrix.shape[1]:
        return _flattened(matrix.T, damping).T
    values, vectors = gram_eigh(matrix)
    return matrix @ ((vectors * (values + damping * values.mean()).rsqrt()) @ vectors.T)


def _sketch(factor: torch.Tensor, other_side: int, width: int) -> torch.Tensor:
    width = max(width, width**2 // other_side)
    if width >= len(factor):
        projection = torch.eye(len(factor))
    else:
        projection = torch.linalg.qr(torch.randn(len(factor), width)).Q * (len(factor) / width) ** 0.5
    return solve_triangular(factor.T, projection.to(factor.device), upper=True)
