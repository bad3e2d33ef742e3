"""Masked language modelling, with new masks at each step (Devlin et al., 2019; Liu et al., 2019)."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from fedsim.base.errors import InputError
from fedsim.data.pieces import Pieces
from fedsim.data.records import Record
from fedsim.data.tasks._base import Task, cross_entropy

# Of the chosen tokens. The rest stay as they are.
_HIDDEN, _REPLACED = 0.8, 0.1


class Mlm(Task):
    head = "MaskedLM"
    adapter_type = None
    learns_from = "text"
    per_token = True
    losses = staticmethod(cross_entropy)
    # Of the masked tokens.
    metric = "accuracy"
    masked_share = 0.15

    def targets(self, record: Record, pieces: Pieces, label_ids: Mapping[str, int]) -> list[int | None]:
        return []

    def for_a_step(
        self, ids: Sequence[int], tokenizer: Any, rng: random.Random
    ) -> tuple[list[int], list[int | None]]:
        """At least one token is chosen, or a short record would often leave no gradient."""
        if tokenizer.mask_token_id is None:
            raise InputError(f"`task: {self.name}` needs a tokenizer with a mask token.")
        inner = [place for place in range(1, len(ids) - 1) if ids[place] != tokenizer.sep_token_id]
        given, targets = list(ids), list[int | None]([None] * len(ids))
        for place in rng.sample(inner, min(len(inner), max(1, round(self.masked_share * len(inner))))):
            targets[place], draw = ids[place], rng.random()
            if draw < _HIDDEN:
                given[place] = tokenizer.mask_token_id
            elif draw < _HIDDEN + _REPLACED:
                given[place] = rng.randrange(len(tokenizer))
        return given, targets

    def answers(self, targets: Sequence[int], labels: Sequence[str]) -> set[object]:
        return set(enumerate(targets))
