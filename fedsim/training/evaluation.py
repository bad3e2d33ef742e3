"""Utility: the F1 over a task's answers, beside what a model that has learnt nothing gets."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fedsim.data.encoding import IGNORED, Encoded
from fedsim.data.tasks import Task, find_task
from fedsim.models import Model
from fedsim.training.batches import Batch
from fedsim.training.onednn import fast_linear_layers

# With padding. Larger batches of long records would be padded more, and are no faster.
_TOKENS_AT_ONCE = 768


class Counts(NamedTuple):
    """Counts of answers, such as classes or entities."""

    correct: int = 0
    predicted: int = 0
    expected: int = 0

    @classmethod
    def of(cls, found: Sequence[set[object]], wanted: Sequence[set[object]]) -> Self:
        correct = sum(len(guess & truth) for guess, truth in zip(found, wanted, strict=True))
        return cls(correct, sum(map(len, found)), sum(map(len, wanted)))

    @classmethod
    def total(cls, counts: Iterable["Counts"]) -> Self:
        return cls(*map(sum, zip(*counts, strict=True)))

    @property
    def f1(self) -> float | None:
        return 200 * self.correct / (self.predicted + self.expected) if self.expected else None


@dataclass(frozen=True)
class Tally:
    """Counts that add up over clients. Only `overall` is sent: the rest would show a client's labels."""

    records: int
    overall: Counts
    # With a label for each token: those of always giving the client's commonest one.
    constant: Counts
    # With labels for whole records: one entry a label.
    by_label: tuple[Counts, ...]

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> Self:
        listed = list(tallies)
        return cls(
            sum(each.records for each in listed),
            Counts.total(each.overall for each in listed),
            Counts.total(each.constant for each in listed),
            tuple(map(Counts.total, zip(*(each.by_label for each in listed), strict=True))),
        )

    @property
    def score(self) -> float | None:
        return self.overall.f1

    @property
    def macro_f1(self) -> float | None:
        """The mean over the labels that occur or are predicted."""
        scores = [each.f1 or 0.0 for each in self.by_label if each.expected or each.predicted]
        return statistics.fmean(scores) if scores and self.overall.expected else None

    def trivial(self, task: Task) -> float | None:
        """The best score of giving every record the same answer, such as the majority class."""
        if not self.by_label or not self.overall.expected:
            return self.constant.f1
        commonest = sorted((each.expected for each in self.by_label), reverse=True)
        sizes = range(1, task.choices(len(commonest))[0] + 1)
        return max(
            Counts(sum(commonest[:k]), k * self.records, self.overall.expected).f1 or 0.0 for k in sizes
        )

    @property
    def chance(self) -> float | None:
        """The expected score of the model's own answers, dealt out to the records at random."""
        if not self.by_label or not self.overall.expected:
            return None
        correct = sum(each.predicted * each.expected for each in self.by_label) / self.records
        return 200 * correct / (self.overall.predicted + self.overall.expected)


def of_like_length(records: Sequence[Encoded]) -> Iterator[list[Encoded]]:
    longest_first, start = sorted(records, key=lambda record: -len(record.ids)), 0
    while start < len(records):
        end = start + max(1, _TOKENS_AT_ONCE // len(longest_first[start].ids))
        yield longest_first[start:end]
        start = end


def _predictions(model: Model, records: Sequence[Encoded], goal: Task) -> Iterator[tuple[Tensor, Tensor]]:
    """Guesses with their truths. A record's label follows from the mean of its windows' logits."""
    windows, truths = defaultdict(list), {}
    for part in of_like_length(records):
        batch = Batch.of(part, model)
        for record, logits, truth in zip(part, batch.logits(model), batch.labels, strict=True):
            if record.window_of and not goal.per_token:
                windows[record.window_of].append(logits)
                truths[record.window_of] = truth
            else:
                yield goal.predict(logits), truth
    for whole, truth in truths.items():
        yield goal.predict(torch.stack(windows[whole]).mean(0)), truth


@torch.no_grad()
def evaluate(model: Model, records: Sequence[Encoded], task: str, labels: Sequence[str]) -> Tally:
    goal = find_task(task)
    model.eval()
    guesses, truths = [], []
    with fast_linear_layers(model):
        for guess, truth in _predictions(model, records, goal):
            guesses.append(guess[truth != IGNORED].tolist())
            truths.append(truth[truth != IGNORED].tolist())
    found, wanted = ([goal.answers(row, labels) for row in rows] for rows in (guesses, truths))
    if not goal.per_token:
        by_label = (
            Counts.of([each & {label} for each in found], [each & {label} for each in wanted])
            for label in labels
        )
        return Tally(len(truths), Counts.of(found, wanted), Counts(), tuple(by_label))
    commonest = [target for target, _ in Counter(target for row in truths for target in row).most_common(1)]
    constant = [goal.answers(commonest * len(row), labels) for row in truths]
    return Tally(len(records), Counts.of(found, wanted), Counts.of(constant, wanted), ())
