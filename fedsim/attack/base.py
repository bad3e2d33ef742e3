"""The base class of attacks. docs/extending.md shows how to write one."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import torch
from pydantic import Field

from fedsim.attack.observation import Observation
from fedsim.base.options import Options
from fedsim.base.tensors import Tensors
from fedsim.data.records import Language


class NotApplicable(Exception):
    """The attack cannot work on this observation. The message says why, and is shown in place of scores."""


class Reach(NamedTuple):
    """The largest update on which an attack is known to work. Beyond it, its failure shows nothing."""

    tokens: int
    steps: int = 1


@dataclass(frozen=True)
class Reconstruction:
    """What an attack recovered. Give exactly one of `texts`, `ids`, `token_set` and `scores`."""

    texts: Sequence[str] | None = None
    # One list of token ids a record.
    ids: Sequence[Sequence[int]] | None = None
    # Token ids with no claim about order or records, surest first.
    token_set: Sequence[int] | None = None
    steps_run: int = 0
    # What a reader of the scores should know, such as a budget that ran out.
    notes: Sequence[str] = ()
    # One entry a record, worked out without the truth: from 0 to 1, and whether the update proves it.
    confidence: Sequence[float] | None = None
    certified: Sequence[bool] | None = None
    # Whether the budget ran out, and what in this update the attack is weak against, such as "pruning".
    cut_short: bool = False
    weaknesses: Sequence[str] = ()
    # From a MembershipAttack: one entry a candidate, higher for a member. Simpler tests may stand beside it
    # by name. `lineup_scores` has one list a lineup.
    scores: Sequence[float] | None = None
    baselines: Mapping[str, Sequence[float]] = field(default_factory=dict)
    lineup_scores: Sequence[Sequence[float]] = ()

    def __post_init__(self) -> None:
        given = [value for value in (self.texts, self.ids, self.token_set, self.scores) if value is not None]
        if len(given) != 1 or isinstance(given[0], str):
            raise ValueError(
                "A Reconstruction takes exactly one of texts, ids, token_set and scores, as a list."
            )
        if any(each is not None and len(each) != len(given[0]) for each in (self.confidence, self.certified)):
            raise ValueError("confidence and certified take one entry for each record.")


@dataclass(frozen=True)
class AttackContext:
    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    # On the clock of time.monotonic().
    deadline: float | None = None
    # A folder for this attack with these options on these observations. It may not exist yet.
    checkpoints: Path | None = None
    # Takes the work done and the work in all, for the progress bar.
    progress: Callable[[float, float], None] = lambda done, total: None

    def out_of_time(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline


class Attack(Options):
    """Recovers text from what the server saw. Fields are its options."""

    # The conditions under which the attack is known to work. They are stored with its scores.
    works_when: ClassVar[str] = "Not stated."
    # Whether it is the strongest known attack on text. Without one, text counts as untested.
    decisive: ClassVar[bool] = False
    # Whether it has no idea which records a client holds. Only then is one right record more than a guess.
    knows_no_records: ClassVar[bool] = False

    knowledge: tuple[Literal["labels", "lengths"], ...] = ()
    adaptive: bool = True
    # For each observation.
    max_seconds: float | None = Field(None, gt=0)

    def reconstruct(self, observation: Observation, context: AttackContext) -> Reconstruction:
        raise NotImplementedError

    def group(self, observations: Sequence[Observation]) -> list[list[Observation]]:
        """Which of a run's observations to attack together, through `reconstruct_many`."""
        return [[observation] for observation in observations]

    def reconstruct_many(
        self, observations: Sequence[Observation], context: AttackContext
    ) -> list[Reconstruction]:
        return [self.reconstruct(observation, context) for observation in observations]

    def reach(self, observation: Observation) -> Reach | None:
        """Without one, the attack's failure never supports the verdict `no leak found`."""
        return None

    def prepare(self, language: Language) -> list[str]:
        """Called before any work. Fetch what is needed or raise InputError.

        Return a sentence for each way in which the options fall short of a full budget.
        """
        return []

    def tamper(self, weights: Tensors, round_number: int) -> Tensors:
        """Change the weights that go out in a captured round. A server that does so is no longer honest."""
        return weights

    def tampers(self) -> bool:
        return type(self).tamper is not Attack.tamper
