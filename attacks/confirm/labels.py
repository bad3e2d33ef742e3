"""For records without the model's labels: those that a step against the update's gradient favours."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment

from attacks.confirm.gradients import TINY, batches
from attacks.confirm.path import Path, Point, unit
from fedsim import Batch, Candidate, Observation, Task, Tensors

# For each weight. Small enough for the logits to follow it in a straight line.
_STEP = 1e-5
# The weight of the logits' change beside the logits.
_TRUST_IN_UPDATE = 2.0


class _Leaning(NamedTuple):
    """A record's logits and their change in that step, with the axes (label, class)."""

    logits: torch.Tensor
    change: torch.Tensor


def with_any_labels(record: Candidate, observation: Observation) -> Candidate:
    """Class 0 wherever the task puts a label."""
    task, tokenizer = observation.objective, observation.tokenizer
    if not task.per_token:
        return replace(record, labels=[0] * task.choices(len(observation.classes))[0])
    if record.label_names is not None:
        return replace(record, labels=[Batch.IGNORED if each is None else 0 for each in record.label_names])
    again = observation.untagged(tokenizer.decode(record.ids, skip_special_tokens=True), len(record.ids))
    if again.ids == record.ids:
        return replace(record, labels=again.labels)
    special = set(tokenizer.all_special_ids)
    return replace(record, labels=[Batch.IGNORED if each in special else 0 for each in record.ids])


def guessed(records: Sequence[Candidate], path: Path, update: Tensors) -> list[Candidate]:
    """A first guess, from the prediction of the model that was sent and from the plain update."""
    found = []
    for record, (logits, change) in zip(records, _leanings(records, path, Point(0), update), strict=True):
        spread = change.std(-1).mean().clamp_min(TINY)
        found.append(_with(record, (logits + _TRUST_IN_UPDATE * change / spread).argmax(-1)))
    return found


def readings(
    records: Sequence[Candidate],
    path: Path,
    point: Point,
    whitened: Tensors,
    task: Task,
    classes: Sequence[str],
) -> list[tuple[Candidate, Candidate]]:
    """For each first guess, its likeliest labels and the next likeliest, which may be the same."""
    # One class a record can be read from the record's own trace. A tag for each token cannot.
    read = [place for place, each in enumerate(records) if each.label_names is not None or not task.per_token]
    leanings = dict(
        zip(read, _leanings([records[place] for place in read], path, point, whitened), strict=True)
    )
    named = [place for place in read if records[place].label_names is not None]
    found = [(each, each) for each in records]
    for place in set(read) - set(named):
        found[place] = _best_two(records[place], leanings[place].change)
    named_records = [records[place] for place in named]
    for place, record in zip(
        named, _assigned(named_records, [leanings[each] for each in named], task, classes), strict=True
    ):
        found[place] = record, record
    return found


def _best_two(record: Candidate, change: torch.Tensor) -> tuple[Candidate, Candidate]:
    """The likeliest labels, and the same with the least sure one changed."""
    sizes, classes = change.topk(2)
    second, unsure = classes[:, 0].clone(), (sizes[:, 0] - sizes[:, 1]).argmin()
    second[unsure] = classes[unsure, 1]
    return _with(record, classes[:, 0]), _with(record, second)


def _assigned(
    records: Sequence[Candidate], leanings: Sequence[_Leaning], task: Task, classes: Sequence[str]
) -> list[Candidate]:
    """With each of a file's names read as the class that its records, all together, speak for."""
    if not records:
        return []
    logits, change = (torch.cat(each) for each in zip(*leanings, strict=True))
    change = change - change.mean(1, keepdim=True)
    # Standardise the change of each class, or of each label's presence, over the records.
    change = change.view(-1, *leanings[0].change.shape) if task.learns_from == "labels" else change
    scores = (change - change.mean(0)) / change.std(0, correction=0).clamp_min(TINY)
    # Squared, so that a few members outweigh many other records.
    evidence = scores.clamp_min(0).square() + logits.log_softmax(-1).view_as(scores)
    given = [[name for name in each.label_names or () if name is not None] for each in records]
    names = sorted({name for record_names in given for name in record_names})
    if task.learns_from == "labels":
        has = torch.tensor([[name in record_names for record_names in given] for name in names]).float()
        chosen = _best_assignment(names, has @ evidence[..., 1] + (1 - has) @ evidence[..., 0], classes)
        rows = [
            [int(index in map(chosen.get, record_names)) for index in range(len(classes))]
            for record_names in given
        ]
    else:
        has = torch.tensor(
            [[name == label for record_names in given for label in record_names] for name in names]
        ).float()
        chosen = _best_assignment(names, has @ evidence, classes)
        rows = [[chosen[name] for name in record_names] for record_names in given]
    return [_with(record, torch.tensor(row)) for record, row in zip(records, rows, strict=True)]


def _best_assignment(names: Sequence[str], evidence: torch.Tensor, classes: Sequence[str]) -> dict[str, int]:
    """One name a class, unless there are too many. Any tag may have been left untrained, as O."""
    shared = [index for index, name in enumerate(classes) if name == "O" or len(names) > len(classes)]
    columns = [*range(len(classes)), *shared * len(names)]
    _, chosen = linear_sum_assignment(evidence[:, columns].numpy(), maximize=True)
    return {name: columns[column] for name, column in zip(names, chosen, strict=True)}


@torch.no_grad()
def _leanings(records: Sequence[Candidate], path: Path, point: Point, gradient: Tensors) -> list[_Leaning]:
    if not records:
        return []
    step = {name: -_STEP * unit(tensor).to(path.model.device) for name, tensor in gradient.items()}
    logits = []
    for nudge in (None, step):
        with path.at(point, exact=True, nudge=nudge) as model:
            found = {
                place: record_logits[labels != Batch.IGNORED].cpu()
                for places, batch in batches(records, model)
                for place, record_logits, labels in zip(
                    places, batch.logits(model), batch.labels, strict=True
                )
            }
        logits.append([found[place] for place in range(len(records))])
    return [_Leaning(before, after - before) for before, after in zip(*logits, strict=True)]


def _with(record: Candidate, classes: torch.Tensor) -> Candidate:
    """`classes` has one for each label that is not ignored."""
    labels = torch.tensor(record.labels)
    return replace(record, labels=labels.masked_scatter(labels != Batch.IGNORED, classes.long()).tolist())
