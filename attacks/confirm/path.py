"""The client's model on its way from the weights that were sent to those it ended at."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from attacks._engine.matmul import FixedMatrix
from attacks.confirm.gradients import TINY, relative_size
from fedsim import Model, Observation, Tensors, View, total_norm

# Narrower models and matrices gain nothing from bfloat16.
_NARROWEST_MODEL, _NARROWEST_MATRIX = 256, 64
# In root mean squares. Adam moves no weight much further than the others.
_LONGEST_ADAM_MOVE = 2


class Point(NamedTuple):
    # How far along the path, from 0 to 1.
    share: float
    dropout: bool = False


def displacement(view: View) -> Tensors:
    """The best guess at how far each weight went."""
    training, moves = view.training, {}
    for name, gradient in view.update.items():
        size = total_norm({name: gradient}) / gradient.numel() ** 0.5 or 1.0
        # DP-SGD's noise moved the client's model. Other noise came afterwards.
        noise = 0 if view.unknown_record_scales else view.noise.get(name, 0)
        trust = max(0, 1 - (noise / size) ** 2)
        clipped = view.unknown_scale and not view.unknown_record_scales
        if training.optimizer != "sgd" and (clipped or training.upload == "gradients"):
            # The size says nothing here, and Adam's steps add up about as a random walk's do.
            steps = (gradient / size).clamp_(-_LONGEST_ADAM_MOVE, _LONGEST_ADAM_MOVE) * training.steps**0.5
        else:
            steps = gradient * training.steps
        moves[name] = steps.mul_(-training.travel / training.steps * trust)
    return moves


class Path:
    """The path is taken to be straight, since only its ends are known."""

    def __init__(self, observation: Observation, moves: Tensors, device: torch.device) -> None:
        self.model: Model = observation.model().requires_grad_(False).to(device)
        self.training = observation.training
        self.displacement = {name: move.to(device) for name, move in moves.items()}
        # Dropout, drift and other records blur a gradient far more than bfloat16 does.
        quick = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        wide = self.model.config.hidden_size >= _NARROWEST_MODEL
        self.quick_dtype = torch.bfloat16 if quick and wide else torch.float32

    def fixed(self, matrix: torch.Tensor, exact: bool = False) -> FixedMatrix:
        small = min(matrix.shape) < _NARROWEST_MATRIX
        dtype = torch.float32 if exact or small else self.quick_dtype
        # In float32, packed copies save a seventh of the time, and take gigabytes in a larger model.
        packs = dtype != torch.float32 or relative_size(self.model) == 1
        return FixedMatrix(matrix, dtype, many_rows=True, packs=packs)

    @contextmanager
    def at(self, point: Point, exact: bool = False, nudge: Tensors | None = None) -> Iterator[Model]:
        """The model at this point of the path, or moved by `nudge` from there."""
        sent = {name: self.model.get_parameter(name).data for name in {*self.displacement, *(nudge or ())}}
        linear = [layer for layer in self.model.modules() if isinstance(layer, torch.nn.Linear)]
        try:
            for name, move in self.displacement.items() if point.share else ():
                self.model.get_parameter(name).data = sent[name].add(move, alpha=point.share)
            for name, move in (nudge or {}).items():
                self.model.get_parameter(name).data = self.model.get_parameter(name).data + move
            for layer in linear:
                vars(layer)["forward"] = partial(_linear, self.fixed(layer.weight, exact), layer.bias)
            is_quick = self.quick_dtype != torch.float32 and not exact
            with self.training.applied_to(self.model), torch.autocast("cpu", enabled=is_quick):
                yield self.model.train(point.dropout)
        finally:
            for name, tensor in sent.items():
                self.model.get_parameter(name).data = tensor
            for layer in linear:
                vars(layer).pop("forward", None)


def _linear(matrix: FixedMatrix, bias: torch.Tensor | None, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(matrix.matrix.dtype) if torch.is_autocast_enabled("cpu") else rows
    if bias is not None and bias.requires_grad:
        return matrix.linear(rows, None) + bias
    return matrix.linear(rows, bias)


def unit(tensor: torch.Tensor) -> torch.Tensor:
    """At a root mean square of 1, from any scale that float32 holds."""
    tensor = tensor / tensor.abs().max().clamp_min(TINY)
    return tensor / tensor.square().mean().sqrt().clamp_min(TINY)
