"""What the truth says of an attack's output: one type for each kind of finding. See docs/scores.md."""

from collections.abc import Iterable
from statistics import NormalDist
from typing import Literal, TypeVar

import numpy as np
from pydantic import ConfigDict, Field

from fedsim.store.redaction import Public, Redactable

METRICS = {
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "best_rougeL": "Best ROUGE-L",
    "rougeL_first": "ROUGE-L, first text",
    "rougeL_second": "ROUGE-L, second text",
    "nerr": "NERR",
    "nerr_numeric": "NERR, numeric",
    "nerr_character": "NERR, words",
    "nerr_anywhere": "NERR, anywhere",
    "token_recovery": "Token recovery",
    "token_precision": "Token precision",
    "token_recovery_sensitive": "Sensitive tokens",
    "token_recovery_other": "Other tokens",
    "crosstalk": "Crosstalk",
    "exact": "Exact",
}
MEMBERSHIP_METRICS = {"auc": "Membership AUC", "tpr_at_1pct_fpr": "Found at 1% false alarms"}
ALL_METRICS = METRICS | MEMBERSHIP_METRICS

# What an attack gives, and what it was shown to give away.
Kind = Literal["text", "tokens", "membership", "extraction"]
Interval = tuple[float, float]
Auc = TypeVar("Auc", float, np.ndarray)


class Frozen(Redactable):
    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class Scores(Frozen):
    """From 0 to 100. None where a score is undefined, which is never a score of 0."""

    rouge1: float | None = None
    rouge2: float | None = None
    rougeL: float | None = None
    best_rougeL: float | None = None
    # Of pairs of texts.
    rougeL_first: float | None = None
    rougeL_second: float | None = None
    nerr: float | None = None
    nerr_numeric: float | None = None
    nerr_character: float | None = None
    nerr_anywhere: float | None = None
    crosstalk: float | None = None
    exact: float | None = None
    token_recovery: float | None = None
    token_precision: float | None = None
    token_recovery_sensitive: float | None = None
    token_recovery_other: float | None = None
    nerr_by_type: Public[dict[str, float | None]] = Field(default_factory=dict)


class ScoredRecord(Redactable):
    truth: str = ""
    recovered: str = ""
    # Which of the attack's texts it is paired with.
    index: int | None = None
    rougeL: float | None = None
    # Ranges of characters: of `truth`, with a type and whether it came back, and of `recovered`, with a kind.
    entities: list[tuple[int, int, str, bool]] = Field(default_factory=list)
    marks: list[tuple[int, int, str]] = Field(default_factory=list)
    # Whether a membership attack found its person, at 1% false alarms.
    confirmed: bool | None = None
    # What the model was trained on, where a defense rewrote `truth`.
    rewritten: str | None = Field(None, exclude_if=lambda value: value is None)


class Count(Frozen):
    exposed: int
    of: int

    @staticmethod
    def total(counts: Iterable["Count"]) -> "Count":
        listed = list(counts)
        return Count(exposed=sum(each.exposed for each in listed), of=sum(each.of for each in listed))


class Evidence(Frozen):
    """What every kind has. `chance` and intervals are the kind's own."""

    # From the permutation test, corrected for this attack's scores. None without other records to draw.
    p_value: float | None = None
    # Whether the client has too few records for that test to reach a verdict.
    few_records: bool = False
    # Whether a record came back exactly, or every member's score lies far above the others'.
    above_noise: bool = Field(False, alias="stands_clear")
    # Whether the truth bears out what the attack certified.
    proven: bool = False
    # Distinct records that came back, or people who were confirmed.
    exposed_records: Count = Count(exposed=0, of=0)
    records: list[ScoredRecord] = Field(default_factory=list)


class UniqueTokens(Frozen):
    """Of the tokens put out that no other record of the client holds, how many are in the batch."""

    right: int
    of: int
    p: float


class MissedValue(Frozen):
    """A marked value that a rewriting left, whole or in part, and whether an attack put out what was left."""

    type: Public[str]
    value: str = ""
    left: str = ""
    is_whole: bool
    is_read: bool
    # Its client's place among the update's contributors.
    contributor: int = 0


class RewrittenEvidence(Frozen):
    """What an attack recovered of the text that was trained on, where a defense rewrote the records."""

    scores: Scores
    exposed_records: Count
    proven: bool
    missed: Public[list[MissedValue]]
    # Distinct values that were rewritten, and came back through the defenses' `read_back`.
    values_read_back: int


class WordEvidence(Evidence):
    """Which of the update's tokens, and so which sensitive values, an attack named."""

    scores: Scores = Scores()
    chance: Scores = Scores()
    # Distinct sensitive values, by their type.
    exposed_spans: Public[dict[str, Count]] = Field(default_factory=dict)
    unique_tokens: UniqueTokens | None = Field(None, alias="telltale")
    # All else is scored against the original records.
    rewritten: RewrittenEvidence | None = None


class TextEvidence(WordEvidence):
    """Which records an attack rebuilt. Their words are exposed with them."""

    # How many records it took the update to hold.
    returned_records: int | None = None


class Separation(Frozen):
    """How well some scores tell members from other records. Both run from 0 to 1."""

    auc: float
    tpr_at_1pct_fpr: float


class RiskiestPeople(Frozen):
    """The test among those with most records or the rarest words."""

    members: int
    non_members: int
    auc: float
    p_value: float | None


class MembershipEvidence(Evidence, Separation):
    """How well an attack told people whose records were trained on from others.

    A field with a default is missing from formats 1 to 3, which counted records.
    """

    auc_interval: Public[Interval]
    tpr_interval: Public[Interval]
    # That of `exposed_records`, which goes by a baseline where one does clearly better.
    exposed_interval: Public[Interval | None] = None
    # The share of new, unused people that the threshold accuses on average.
    false_alarm_rate: float | None = None
    # All members, of whom `members` were tested.
    people_trained: int | None = None
    members: int
    non_members: int
    found: int
    # The highest AUC that the test and its baselines leave open, at 95% confidence.
    auc_at_most: float
    baselines: Public[dict[str, Separation]]
    # The AUC of a test that never reads the update, and whether it shows the two sides to be unlike.
    blind_auc: float | None
    unlike: bool
    # Points of the ROC curve: the false-positive rate and the true-positive rate.
    roc: Public[list[Interval]]
    # `p_value` puts these three tests together: of the whole ranking, of its top, and among the riskiest.
    p_average: float | None = None
    p_top: float | None = None
    riskiest: RiskiestPeople | None = None
    # How rarely members with many records rank as high, and all members lie as far above the others.
    p_most_records: float = 1.0
    p_above_noise: float = 0.0

    @property
    def tests(self) -> list[Separation]:
        return [self, *self.baselines.values()]

    @property
    def exposed_share(self) -> tuple[float, Interval]:
        return self.exposed_records.exposed / self.members, self.exposed_interval or self.tpr_interval

    @property
    def best_auc(self) -> float:
        return max(each.auc for each in self.tests)


class ExtractionEvidence(Evidence):
    """`exposed_records` counts members with an identifier that the model wrote, and its base did not."""

    # The same among unused people.
    unused: Count
    # Members with an identifier that the base model wrote.
    base: Count
    # The members' identifiers.
    by_type: Public[dict[str, Count]]


class LinkingEvidence(Count):
    """How often the true value ranks first in its lineup. `rate` and `chance` run from 0 to 1."""

    rate: float
    chance: float
    p_value: float
    by_type: Public[dict[str, "LinkingEvidence"]] = Field(default_factory=dict)


def auc_error(members: int, others: int, auc: Auc) -> Auc:
    """The standard error, from the counts alone (Hanley and McNeil, 1982)."""
    spread = 1 + (members - 1) * (1 - auc) / (2 - auc) + (others - 1) * auc / (1 + auc)
    return (auc * (1 - auc) * spread / (members * others)) ** 0.5


def auc_limits(auc: float, members: int, others: int, confidence: float) -> Interval:
    """The true values that the measured one does not rule out, so that a perfect score still has a margin.

    Each limit holds alone with this confidence.
    """
    grid = np.linspace(0, 1, 1001)
    kept = grid[abs(grid - auc) <= NormalDist().inv_cdf(confidence) * auc_error(members, others, grid) + 5e-4]
    return round(float(kept[0]), 3), round(float(kept[-1]), 3)
