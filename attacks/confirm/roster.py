"""The records that one update is matched with, and the labels or masks under which they are tried."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from attacks.confirm.gradients import batches
from attacks.confirm.labels import guessed, readings, with_any_labels
from attacks.confirm.masks import Masks
from attacks.confirm.path import Path, Point
from attacks.confirm.updates import Update
from fedsim import Candidate, Tensors, next_token_labels

# Reference records that are scored beside the candidates, to show what no membership looks like.
_UNUSED = 64
_WHITENING_TOKENS = 7000
Item = TypeVar("Item")


class Roster:
    """It draws from torch's global generator."""

    def __init__(self, update: Update, path: Path) -> None:
        observation = self._observation = update.observation
        self._update, self._path, self.count = update, path, len(observation.candidates)
        reference = _shuffled(observation.reference)
        scored, spare = [*observation.candidates, *reference[:_UNUSED]], _first_tokens(reference[_UNUSED:])
        self._records = [*scored, *spare, *itertools.chain(*observation.lineups)]
        self._scored, self._lineups_start = len(scored), len(scored) + len(spare)
        self.unused = torch.arange(len(scored)) >= self.count
        self.as_given: Callable[[Sequence[Candidate]], list[Candidate]] = list
        task = observation.objective
        if task.is_causal:
            self._records = [
                replace(each, labels=each.labels or next_token_labels(each.ids)) for each in self._records
            ]
        if task.masks_tokens:
            self.as_given = Masks(observation, update.view, self.all_text).on
        self._unlabelled = [
            place
            for place, record in enumerate(self._records)
            if record.labels is None and not task.is_self_supervised
        ]
        for place in self._unlabelled:
            self._records[place] = with_any_labels(self._records[place], observation)
        # Labels that are picked to match raise a score, so reference text gets them only if candidates do.
        picks = any(each.labels is None and each.label_names is None for each in observation.candidates)
        self._doubtful = [
            place for place in self._unlabelled if picks or self._records[place].label_names is not None
        ]
        self._runners_up = list(self._records)
        order = [*_shuffled(range(len(scored))), *range(len(scored), self._lineups_start)]
        self._sample = order[: len(_first_tokens([self._records[place] for place in order]))]
        # A class that is read from the update afterwards needs a first guess only for whitening.
        read_later = set() if task.per_token else set(self._doubtful) - set(self._sample)
        places = [place for place in self._unlabelled if place not in read_later]
        for place, record in zip(places, guessed(self._at(places), path, update.view.update), strict=True):
            self._records[place] = self._runners_up[place] = record

    def read_labels(self, whitened: Tensors) -> None:
        task, classes = self._observation.objective, self._observation.classes
        point = Point(self._update.points[0].share)
        read = readings(self._at(self._doubtful), self._path, point, whitened, task, classes)
        for place, (first, second) in zip(self._doubtful, read, strict=True):
            self._records[place], self._runners_up[place] = first, second

    @property
    def all_text(self) -> list[Candidate]:
        return self._records[: self._lineups_start]

    @property
    def sample(self) -> list[Candidate]:
        """Enough text to whiten with."""
        return self._at(self._sample)

    @property
    def scored(self) -> list[Candidate]:
        """The candidates, and then some reference records."""
        return self._records[: self._scored]

    @property
    def versions(self) -> list[list[Candidate]]:
        """A wrong label turns a record's gradient away, so a doubtful one is tried both ways."""
        if self._runners_up[: self.count] == self._records[: self.count]:
            return [self.scored]
        return [self.scored, self._runners_up[: self._scored]]

    @property
    def in_lineups(self) -> list[Candidate]:
        return self._records[self._lineups_start :]

    @torch.no_grad()
    def loss_drop(self) -> torch.Tensor:
        """The update's part of the fall in each candidate's log loss over the whole training."""
        drop, records = torch.zeros(self.count), self.as_given(self._records[: self.count])
        for share, sign in itertools.compress(
            ((0, 1), (1, -1)), (self._update.is_first, self._update.is_last)
        ):
            with self._path.at(Point(share), exact=True) as model:
                for places, batch in batches(records, model):
                    drop[places] += sign * batch.record_losses(model).clamp_min(1e-12).log().cpu()
        return drop

    def _at(self, places: Sequence[int]) -> list[Candidate]:
        return [self._records[place] for place in places]


def _shuffled(items: Sequence[Item]) -> list[Item]:
    return [items[index] for index in torch.randperm(len(items)).tolist()]


def _first_tokens(records: list[Candidate]) -> list[Candidate]:
    starts = itertools.accumulate((len(each.ids) for each in records), initial=0)
    return [each for each, start in zip(records, starts, strict=False) if start < _WHITENING_TOKENS]
