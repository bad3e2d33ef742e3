"""The gradients that untangle reads, each with the noise that is on it.

The noise level comes from what the defenses declare, from the rounding of a weight difference, and from the
key bias's gradient, which is zero without noise. Directions below it are left out of every span.
"""

import math
from dataclasses import dataclass

import torch
from torch import nn

from attacks._engine.lora import adapter_has_trained, lora_a
from attacks._engine.spectra import gram_eigh
from attacks.untangle.encoder import Encoder
from fedsim import Tensors, View

# The deviation of a float32's rounding error, as a share of its size.
ROUNDING = 3e-8
# Singular values this far below the largest are rounding errors of the client's matrix product.
_MIN_SINGULAR_VALUE = 3e-7
_MAX_LOST = 0.99
# On the largest singular value that noise alone would have.
_EDGE_MARGIN = 1.05
_NEGLIGIBLE_NOISE = 1e-3
# The share of a matrix of signs that is not explained by the matrix itself: 1 - 2 / pi.
_LOST_IN_SIGNS = 0.36


@dataclass(frozen=True)
class RowSpace:
    """The directions of a matrix's rows that stand above its noise, strongest first."""

    # Orthonormal, in float64.
    directions: torch.Tensor
    # For each direction.
    signal_share: torch.Tensor


class Gradients:
    def __init__(self, view: View, sent: Tensors | None, encoder: Encoder) -> None:
        """`sent` is given where the update is a difference of weights, which rounded it."""
        self.view, self._sent, self.encoder = view, sent, encoder
        layer = encoder.layers[0]
        key, query = (view.update.get(f"{encoder.name_of(part)}.bias") for part in (layer.key, layer.query))
        # Softmax ignores a key's bias, so that gradient is all noise, whether a defense declared it or not.
        self._measured = 0.0
        is_zero_without_noise = view.family.has_no_gradient(f"{encoder.name_of(layer.key)}.bias")
        if is_zero_without_noise and key is not None and query is not None and _rms(key) > 1e-4 * _rms(query):
            self._measured = _rms(key)

    @property
    def dropout_rate(self) -> float:
        """The rate of the dropout on the embeddings, or 0 if it was off."""
        return (self.view.training.dropout or self.encoder.dropout_rate) * self.view.dropout

    def has(self, layer: nn.Module) -> bool:
        parts = ["weight"] if layer.bias is None else ["weight", "bias"]
        return all(f"{self.encoder.name_of(layer)}.{part}" in self.view.update for part in parts)

    def shows_activations(self) -> bool:
        return all(
            all(map(self.has, layers)) or self.adapters(layers) is not None
            for layers in self.encoder.span_layers
        )

    def adapters(self, layers: list[nn.Module]) -> torch.Tensor | None:
        """The gradients of the layers' LoRA A matrices, whose rows are sums of the layers' inputs."""
        found = self._adapter_gradients(layers).values()
        scaled = [tensor.to(self.encoder.position_rows) / tensor.norm() for tensor in found]
        return torch.cat(scaled) if scaled else None

    def adapter_noise(self, layers: list[nn.Module]) -> float:
        """The expected length of the error in a column of `adapters`."""
        found = self._adapter_gradients(layers).items()
        return math.hypot(*(self.noise(name) * len(each) ** 0.5 / float(each.norm()) for name, each in found))

    def _adapter_gradients(self, layers: list[nn.Module]) -> Tensors:
        # While B is zero, A's true gradient is zero, and a single step sends only a defense's noise.
        names = [
            lora_a(self.encoder.name_of(layer))
            for layer in layers
            if self.view.training.steps > 1 or adapter_has_trained(layer)
        ]
        update = self.view.update
        return {name: update[name] for name in names if name in update and update[name].any()}

    def can_centre(self, layer: nn.Module) -> bool:
        """Signs and pruning leave the bias on another scale than the weight."""
        return self.has(layer) and layer.bias is not None and not self.is_distorted(layer)

    def table(self, name: str | None) -> tuple[torch.Tensor, float] | None:
        return (self.view.update[name], self.noise(name)) if name in self.view.update else None

    def noise(self, name: str) -> float:
        """The deviation of the additive error on an entry."""
        added = max(self.view.noise.get(name, 0.0), self._measured)
        if self._sent is None:
            return added
        training = self.view.training
        rounded = ROUNDING * _rms(self._sent[name]) * training.steps**0.5 / training.travel
        return (added**2 + (rounded * self.view.rescaled_by) ** 2) ** 0.5

    def noise_ratio(self, layer: nn.Module) -> float:
        """The energy of dropout, pruning and noise on the first layer's inputs, over the inputs' own."""
        name, rate = self._weight_name(layer), self.dropout_rate
        size = max(_rms(self.view.update[name]), 1e-30)
        lost = min(_MAX_LOST, self._share_lost(name) + (self.noise(name) / size) ** 2)
        return rate / (1 - rate) + lost / (1 - lost)

    def is_distorted(self, layer: nn.Module) -> bool:
        return self.view.imitate is not None or self._weight_name(layer) in self.view.known

    def is_clean(self, layer: nn.Module) -> bool:
        name = self._weight_name(layer)
        return not self.is_distorted(layer) and self.noise(name) <= _NEGLIGIBLE_NOISE * _rms(
            self.view.update[name]
        )

    def centred(self, layer: nn.Module, centre: torch.Tensor) -> torch.Tensor:
        """A linear layer's weight gradient, had `centre` been taken off its inputs.

        It sums each token's input, weighted by its `grad_output`, and the bias's gradient sums those.
        """
        name = self.encoder.name_of(layer)
        weight = self._weight(layer).to(centre)
        if not self.can_centre(layer):
            return weight
        return weight - self.view.update[f"{name}.bias"].to(centre)[:, None] * centre

    def inputs_of(self, layers: list[nn.Module], centre: torch.Tensor) -> RowSpace:
        """The span of the input that `layers` share, less `centre`."""
        return row_space(torch.cat([self.centred(layer, centre) for layer in layers]), self._error(layers))

    def of_inputs(self, layers: list[nn.Module]) -> tuple[torch.Tensor, float]:
        """Rows that are sums of the input that `layers` share, and the deviation of an entry's error."""
        if (rows := self.adapters(layers)) is not None:
            return rows, self.adapter_noise(layers) / len(rows) ** 0.5
        return self.stacked(layers).double(), self._error(layers)

    def _error(self, layers: list[nn.Module]) -> float:
        variances = [
            self.noise(name) ** 2 + self._share_lost(name) * _rms(self.view.update[name]) ** 2
            for name in map(self._weight_name, layers)
        ]
        return (sum(variances) / len(layers)) ** 0.5

    def stacked(self, layers: list[nn.Module]) -> torch.Tensor:
        return torch.cat(list(map(self._weight, layers))).to(self.encoder.device)

    def _weight(self, layer: nn.Module) -> torch.Tensor:
        name = self._weight_name(layer)
        return self.view.family.as_linear(name, self.view.update[name])

    def _weight_name(self, layer: nn.Module) -> str:
        return f"{self.encoder.name_of(layer)}.weight"

    def _share_lost(self, name: str) -> float:
        """Pruning and signs act like noise that takes this share of a tensor's energy."""
        kept = float(self.view.known[name].float().mean()) if name in self.view.known else 1.0
        return 1 - kept * (1 - _LOST_IN_SIGNS if self.view.imitate else 1)


def row_space(matrix: torch.Tensor, noise: float) -> RowSpace:
    wide = matrix.shape[0] < matrix.shape[1]
    squares, vectors = gram_eigh(matrix.T if wide else matrix)
    values, vectors = squares.flip(0).sqrt(), vectors.flip(1)
    # The largest singular value of noise alone (Marchenko and Pastur, 1967).
    edge = _EDGE_MARGIN * noise * sum(side**0.5 for side in matrix.shape)
    rank = int((values > max(edge, _MIN_SINGULAR_VALUE * float(values[0]))).sum())
    values, vectors = values[:rank], vectors[:, :rank]
    directions = (vectors / values).T @ matrix if wide else vectors.T
    return RowSpace(directions, 1 - (edge / values) ** 2)


def _rms(tensor: torch.Tensor) -> float:
    return float(tensor.norm(dim=-1).double().norm()) / tensor.numel() ** 0.5
