"""Labels for records that came without: those that a step against the update's gradient favours."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from attacks.confirm.gradients import TINY, batches
from attacks.confirm.path import Path, Point, unit
from fedsim import Candidate, Observation, Tensors
from fedsim.data.encoding import IGNORED, encode
from fedsim.data.records import Record
from fedsim.data.tasks import find_task

# For each weight. Small enough for the logits to follow it in a straight line.
_STEP = 1e-5


def with_any_labels(record: Candidate, observation: Observation) -> Candidate:
    """Class 0 wherever the task puts a label."""
    task, tokenizer = find_task(observation.task), observation.tokenizer
    if not task.per_token:
        return replace(record, labels=[0] * task.choices(len(observation._folder.plan.labels))[0])
    text = Record(tokenizer.decode(record.ids, skip_special_tokens=True))
    (again,) = encode([text], tokenizer, task=task.name, labels=["O"], max_length=len(record.ids))
    if again.ids == record.ids:
        return replace(record, labels=again.labels)
    special = set(tokenizer.all_special_ids)
    return replace(record, labels=[IGNORED if each in special else 0 for each in record.ids])


@torch.no_grad()
def relabelled(records: Sequence[Candidate], path: Path, gradient: Tensors, trust: float) -> list[Candidate]:
    """`trust` weighs the logits' change against the prediction of the model that was sent."""
    if not records:
        return []
    direction = {name: unit(tensor).to(path.model.device) for name, tensor in gradient.items()}
    logits = []
    for step in (0, -_STEP):
        with path.at(Point(step), exact=True, direction=direction) as model:
            logits.append([(places, batch.logits(model).cpu()) for places, batch in batches(records, model)])
    found = list(records)
    for (places, before), (_, after) in zip(*logits, strict=True):
        for place, sent, change in zip(places, before, after - before, strict=True):
            labels = torch.tensor(records[place].labels)
            sent, change = sent[: len(labels)], change[: len(labels)]
            best = (sent + trust * change / change.std(-1, keepdim=True).mean().clamp_min(TINY)).argmax(-1)
            found[place] = replace(records[place], labels=best.where(labels != IGNORED, IGNORED).tolist())
    return found
