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
    """The attack cannot work on this observation. Its message is shown in place of scores."""


class Reach(NamedTuple):
    """The largest update on which an attack is known to work.

    Beyond it, the attack's failure shows nothing.

    Args:
        tokens: In all its records.
        steps: Local steps.
    """

    tokens: int
    steps: int = 1


@dataclass(frozen=True)
class Reconstruction:
    """What an attack recovered: exactly one of `texts`, `ids`, `token_set`, `scores` and `completions`.

    Args:
        texts, ids: Each record's text or token ids.
        token_set: Token ids without order or records, surest first.
        steps_run: Of its optimizer.
        notes: For a reader of the scores.
        confidence, certified: For each record: from 0 to 1, and whether the update proves it.
        cut_short: Whether the budget ran out.
        weaknesses: What in this update it is weak against, such as "pruning". They reach redacted reports, so
            must quote no text.
        scores: One a candidate, higher for a member.
        baselines: Simpler tests' scores, by name.
        lineup_scores: One list a lineup.
        completions, base_completions: The token ids that the released model and its base add to each prompt.
    """

    texts: Sequence[str] | None = None
    ids: Sequence[Sequence[int]] | None = None
    token_set: Sequence[int] | None = None
    steps_run: int = 0
    notes: Sequence[str] = ()
    confidence: Sequence[float] | None = None
    certified: Sequence[bool] | None = None
    cut_short: bool = False
    weaknesses: Sequence[str] = ()
    scores: Sequence[float] | None = None
    baselines: Mapping[str, Sequence[float]] = field(default_factory=dict)
    lineup_scores: Sequence[Sequence[float]] = ()
    completions: Sequence[Sequence[int]] | None = None
    base_completions: Sequence[Sequence[int]] = ()

    def __post_init__(self) -> None:
        outputs = (self.texts, self.ids, self.token_set, self.scores, self.completions)
        given = [value for value in outputs if value is not None]
        if len(given) != 1 or isinstance(given[0], str):
            raise ValueError(
                "A Reconstruction takes exactly one of texts, ids, token_set, scores and completions, as a"
                " list."
            )
        if any(each is not None and len(each) != len(given[0]) for each in (self.confidence, self.certified)):
            raise ValueError("confidence and certified take one entry for each record.")


@dataclass(frozen=True)
class AttackContext:
    """What a run gives an attack.

    Args:
        seed, device: To draw from, and to compute on.
        deadline: In `time.monotonic()`. Ask `out_of_time()`.
        checkpoints: A folder for these options and observations. It may not exist yet.
        progress: Takes the work done and the total.
    """

    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    deadline: float | None = None
    checkpoints: Path | None = None
    progress: Callable[[float, float], None] = lambda done, total: None

    def out_of_time(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline


class Attack(Options):
    """Recovers text from what the server saw. Fields are its options.

    Args:
        knowledge, adaptive, max_seconds, when: [Every attack's options](attacks.md).

    Attributes:
        works_when: Where it is known to work. Stored with its scores.
        decisive: Whether it is the strongest known attack on text. Without one, text counts as untested.
        knows_no_records: Whether it has no idea which records a client holds. One exact record is then a
            leak, even among few.
    """

    works_when: ClassVar[str] = "Not stated."
    decisive: ClassVar[bool] = False
    knows_no_records: ClassVar[bool] = False

    knowledge: tuple[Literal["labels", "lengths"], ...] = ()
    adaptive: bool = True
    max_seconds: float | None = Field(None, gt=0)
    # It changes no score, so it is not stored with one.
    when: Literal["always", "needed"] = Field("always", exclude=True)

    def reconstruct(self, observation: Observation, context: AttackContext) -> Reconstruction:
        """Return a `Reconstruction`, or raise `NotApplicable`."""
        raise NotImplementedError

    def group(self, observations: Sequence[Observation]) -> list[list[Observation]]:
        """Which observations go to `reconstruct_many` together."""
        return [[observation] for observation in observations]

    def reconstruct_many(
        self, observations: Sequence[Observation], context: AttackContext
    ) -> list[Reconstruction]:
        return [self.reconstruct(observation, context) for observation in observations]

    def reach(self, observation: Observation) -> Reach | None:
        """Without a `Reach`, its failure never supports `no leak found`."""
        return None

    def prepare(self, language: Language) -> list[str]:
        """Before the run, fetch what is needed or raise `InputError`. Return a sentence for each way in which
        the budget falls short.
        """
        return []

    def tamper(self, weights: Tensors, round_number: int) -> Tensors:
        """Change the weights that go out in captured rounds, which then do not train the model. Every score
        of the run is marked `tampered`.
        """
        return weights

    def tampers(self) -> bool:
        return type(self).tamper is not Attack.tamper
