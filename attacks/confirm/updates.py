"""One round or a training's stretches, each with the weights' way and the points to take gradients at."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from attacks.confirm.gradients import batches, factors
from attacks.confirm.path import Path, Point, displacement
from fedsim import Candidate, Observation, Tensors, View

_PROBES = 16


class Update(NamedTuple):
    observation: Observation
    view: View
    # How far each weight went while the update was made.
    displacement: Tensors
    # Where to take gradients, the most telling first. A record matches best near the step that used it.
    points: list[Point]
    # Whether the training starts and ends with it. The simpler tests look only there.
    is_first: bool = True
    is_last: bool = True

    def path(self, device: torch.device) -> Path:
        return Path(self.observation, self.displacement, device)

    @property
    def middle(self) -> Point:
        """The one point that serves best where only the sum of all steps shows."""
        shares = [each.share for each in self.points]
        return Point(sum(shares) / len(shares))

    def trains(self, name: str) -> bool:
        return name in self.view.update and bool(self.view.update[name].any())


class Updates:
    """Each is as large as the model, so they are read one at a time."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        self.observations = observations
        self._last: View | None = None

    @property
    def last_view(self) -> View:
        self._last = self._last or self.observations[-1].view()
        return self._last

    def each(self) -> Iterator[Update]:
        count, rate = len(self.observations), 0.0
        if count > 1:
            self._last = None
        for place, observation in enumerate(self.observations):
            is_last, rounds = place == count - 1, max(1, len(observation.rounds))
            view = self.last_view if is_last else observation.view()
            # A single step is taken at the weights that were sent.
            moves = (
                displacement(view)
                if rounds == 1 or view.training.steps > 1 or _is_released(observation)
                else {}
            )
            if is_last:
                # Where the last stretch ends is not shown. The model follows the update as it did before.
                drift = ((name, tensor * rate) for name, tensor in view.update.items() if rate)
            else:
                steps = _mean_steps(observation, self.observations[place + 1])
                drift, rate = (each for each in steps.items()), _slope(steps, view.update)
            for name, step in drift if rounds > 1 else ():
                moves[name] = step.mul_(rounds - 1).add_(moves.get(name, 0))
            yield Update(observation, view, moves, _points(observation, view, count), not place, is_last)

    def as_one(self) -> Update:
        """The mean update of all rounds, on the way from the first stretch's weights to the last's."""
        first, *_, last = self.observations
        total = sum(len(each.rounds) for each in self.observations)
        mean: Tensors = {}
        variances: dict[str, float] = defaultdict(float)
        for observation in self.observations:
            view = self.last_view if observation is last else observation.view()
            share = len(observation.rounds) / total
            for name, tensor in view.update.items():
                mean[name] = (tensor * share).add_(mean.get(name, 0))
                variances[name] += (share * view.noise.get(name, 0)) ** 2
        noise = {name: variance**0.5 for name, variance in variances.items() if variance}
        return Update(
            first, self.last_view.replace(update=mean, noise=noise), _between(first, last), [Point(0.7)]
        )


def likeness(path: Path, records: Sequence[Candidate]) -> float:
    """The cosine of gradients at both ends. Those at the input have passed through every layer."""
    ends = []
    for share in (0, 1):
        with path.at(Point(share), exact=True) as model:
            _, batch = next(batches(records[:_PROBES], model))
            layers = {"words": model.get_input_embeddings()}
            ends.append(factors(model, batch, layers)["words"].output_gradients.flatten(1))
    # Behind a head of zeros there is no gradient, and `factors` keeps only the first token's.
    return float(F.cosine_similarity(ends[0], ends[1]).mean()) if ends[0].shape == ends[1].shape else 0.0


def _points(observation: Observation, view: View, stretches: int) -> list[Point]:
    dropout, one_step = view.training.dropout != 0, view.training.steps == 1 and not _is_released(observation)
    has_adapters = any(map(view.family.is_in_adapter, view.update))
    if stretches == 1 and not _is_released(observation):
        if one_step:
            return [Point(0), Point(0, True)] if dropout else [Point(0)]
        if not has_adapters:
            return [Point(0.85), Point(0.35), Point(0.6, dropout), Point(0.1)]
    if one_step:
        return [Point(0.5 if len(observation.rounds) > 1 else 0)]
    # Three stretches are three points of the training already.
    return [Point(0.6)] if stretches > 2 else [Point(0.85), Point(0.35)]


def _is_released(observation: Observation) -> bool:
    """Its one step stands for a whole training."""
    return observation.observer == "released"


def _between(early: Observation, late: Observation) -> Tensors:
    start = early.weights()
    return {name: tensor - start[name] for name, tensor in late.weights().items() if name in start}


def _mean_steps(stretch: Observation, following: Observation) -> Tensors:
    return {name: move.div_(len(stretch.rounds)) for name, move in _between(stretch, following).items()}


def _slope(steps: Tensors, update: Tensors) -> float:
    """The multiple of the update that is nearest to the steps."""
    names = steps.keys() & update.keys()
    energy = sum(float(update[name].double().square().sum()) for name in sorted(names))
    along = sum(float((steps[name].double() * update[name]).sum()) for name in sorted(names))
    return along / energy if energy else 0.0
