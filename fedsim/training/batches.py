"""Drawing batches and padding them into tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np
import torch

from fedsim.base.seeds import derive_seed, secure_rng
from fedsim.data.encoding import IGNORED
from fedsim.data.people import places_by_person
from fedsim.models import Model
from fedsim.models.building import task_of
from fedsim.models.families import family_of
from fedsim.training.settings import RecordLoss, Training


def draw_batches(records: int, training: Training, round_number: int, seed: int) -> list[list[int]]:
    """The indices of each local step's records. They follow from the round alone, not from earlier calls."""
    steps = range((round_number - 1) * training.steps, round_number * training.steps)
    size = training.batch_size
    if training.sampling == "poisson":
        draws = (secure_rng(seed, "poisson", step).random(records) for step in steps)
        return [np.flatnonzero(draw < size / records).tolist() for draw in draws]
    per_epoch = math.ceil(records / size) if training.sampling == "epochs" else max(1, records // size)
    orders = {
        epoch: np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(records)
        for epoch in {step // per_epoch for step in steps}
    }
    return [orders[step // per_epoch][step % per_epoch * size :][:size].tolist() for step in steps]


def draw_records(persons: Sequence[str], training: Training, round_number: int, seed: int) -> list[list[int]]:
    """As `draw_batches`, given each record's person, so that `by_person` holds."""
    if not training.by_person:
        return draw_batches(len(persons), training, round_number, seed)
    people = places_by_person(persons)
    drawn = draw_batches(len(people), training, round_number, seed)
    return [[place for person in batch for place in people[person]] for batch in drawn]


class Tokenized(Protocol):
    @property
    def ids(self) -> list[int]: ...

    @property
    def labels(self) -> list[int] | None: ...


@dataclass(frozen=True)
class Batch:
    """Padded records. Take losses from its methods, which apply the defenses' `loss` hooks.

    Args:
        ids, mask: A row for each record. The mask is 0 on padding.
        labels: A column for each target, such as one class or each token's tag.
        per_token: Whether those are the columns of `ids`.
        record_loss: Replaces each record's loss.
        persons: Each row's `Record.person`. A row without one is a person of its own.

    Attributes:
        IGNORED: The label that the loss skips.
    """

    IGNORED: ClassVar[int] = IGNORED

    ids: torch.Tensor
    mask: torch.Tensor
    labels: torch.Tensor
    per_token: bool = True
    record_loss: RecordLoss | None = None
    persons: tuple[str, ...] = ()

    @classmethod
    def of(cls, records: Sequence[Tokenized], model: Model) -> "Batch":
        """From records with `ids` and `labels`, and perhaps a `person`."""

        def padded(rows: list[list[int]], fill: int) -> torch.Tensor:
            width = max(map(len, rows), default=0)
            table = [row + [fill] * (width - len(row)) for row in rows]
            return torch.tensor(table, dtype=torch.long, device=model.device).view(len(rows), width)

        return cls(
            padded([record.ids for record in records], model.config.pad_token_id or 0),
            padded([[1] * len(record.ids) for record in records], 0),
            padded([record.labels or [] for record in records], IGNORED),
            task_of(model).per_token,
            persons=tuple(getattr(record, "person", "") for record in records),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | list[int]) -> "Batch":
        width = int(self.mask[rows].sum(1).max())
        labels = self.labels[rows, :width] if self.per_token else self.labels[rows]
        # Opacus calls `view` on a layer's input, which a slice does not allow.
        ids, mask = self.ids[rows, :width].contiguous(), self.mask[rows, :width].contiguous()
        places = range(len(self))[rows] if isinstance(rows, slice) else rows
        persons = tuple(self.persons[place] for place in places) if self.persons else ()
        return replace(self, ids=ids, mask=mask, labels=labels.contiguous(), persons=persons)

    def rows_by_person(self) -> list[list[int]]:
        """The rows of each person. `batch[rows]` is a batch of those alone."""
        return places_by_person(self.persons or [""] * len(self))

    def inputs(self, model: Model) -> dict[str, torch.Tensor]:
        """The model's arguments, with the segment ids of pairs."""
        family = family_of(model.config)
        inputs = {"input_ids": self.ids, **family.inputs(model, self.mask)}
        segments = family.segments(model, self.ids)
        return inputs if segments is None else {**inputs, "token_type_ids": segments}

    def logits(self, model: Model) -> torch.Tensor:
        """Shaped like `labels`, with classes last."""
        logits = model(**self.inputs(model)).logits
        return task_of(model).class_logits(logits).view(*self.labels.shape, -1)

    def loss(self, model: Model) -> torch.Tensor:
        """The mean over all labels.

        It equals the loss that transformers computes.
        """
        return self._losses(model).sum() / (self.labels != IGNORED).sum().clamp_min(1)

    def record_losses(self, model: Model) -> torch.Tensor:
        """One a record, independent of the others."""
        return self._losses(model).sum(1) / (self.labels != IGNORED).sum(1).clamp_min(1)

    def _losses(self, model: Model) -> torch.Tensor:
        """A row for each record, which sums to its loss times its number of targets."""
        logits = self.logits(model)
        losses = task_of(model).losses(logits, self.labels)
        if self.record_loss is None:
            return losses
        # One record at a time, so that no hook can mix records, which would void DP-SGD's clipping.
        totals = list(losses.sum(1))
        for row, labelled in enumerate(self.labels != IGNORED):
            if targets := int(labelled.sum()):
                plain = totals[row] / targets
                totals[row] = targets * self.record_loss(
                    plain, logits[row, labelled], self.labels[row, labelled]
                )
        return torch.stack(totals)[:, None]
