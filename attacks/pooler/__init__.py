"""LAMP with the pooler's recovered inputs as a second target (Li, Liu and Lei, 2023)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from scipy.optimize import linear_sum_assignment

from attacks._engine.engine import Engine, Matcher
from attacks._engine.guess import Guess
from attacks._engine.target import Problem
from attacks._head import trained_head
from attacks._tensor.moments import Recovery
from attacks.lamp import Lamp
from attacks.pooler.features import recover_features, widened
from fedsim import Observation, Tensors


class Pooler(Lamp):
    """Recovers each record's [CLS] state and matches it too. It widens the pooler: not honest-but-curious."""

    knows_no_records = True
    works_when = "Classification of up to four short records, after one local step."

    # The units that are added. With 0 the server stays honest, and learns the states' span.
    units: int = Field(30_000, ge=0)
    feature_weight: float = Field(0.05, ge=0)

    def tampers(self) -> bool:
        return self.units > 0

    def tamper(self, weights: Tensors, round_number: int) -> Tensors:
        return widened(weights, self.units, torch.Generator().manual_seed(round_number))

    def group(self, observations: Sequence[Observation]) -> list[list[Observation]]:
        return [[observation] for observation in observations]

    def make_matcher(self, observation: Observation, device: torch.device) -> Matcher:
        gradient = observation.view().update
        features = recover_features(observation.weights(), gradient, observation.records)
        engine = _WithFeatures(
            observation.model().to(device), observation.training.dropout, getattr(torch, self.precision)
        )
        engine.aim_at(features, trained_head(gradient).hidden, self.feature_weight)
        return engine


class _WithFeatures(Engine):
    def aim_at(self, features: Recovery, layer: str, weight: float) -> None:
        self._kind, self._weight = features.kind, weight
        self._vectors = features.vectors.float().to(self.model.device)
        self.model.get_submodule(layer).register_forward_pre_hook(self._note_states)

    def _note_states(self, layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        self._states = inputs[0]

    def narrowed(self, problem: Problem, guess: Guess, record: int) -> tuple[Problem, Guess, int]:
        """The states are paired over the whole batch."""
        return problem, guess, record

    def _measure(self, problems: Sequence[Problem], guess: Guess, with_grad: bool) -> torch.Tensor:
        distances = super()._measure(problems, guess, with_grad)
        squares = (
            (F.normalize(self._states, dim=1) @ self._vectors.T)
            .square()
            .view(guess.size, -1, len(self._vectors))
        )
        if self._kind == "span":
            return distances + self._weight * (1 - squares.sum(2).mean(1))
        pairings = (
            linear_sum_assignment(guess_squares, maximize=True)
            for guess_squares in squares.detach().nan_to_num().cpu().numpy()
        )
        matched = torch.stack(
            [guess_squares[pairing].mean() for guess_squares, pairing in zip(squares, pairings, strict=True)]
        )
        return distances + self._weight * (1 - matched)
