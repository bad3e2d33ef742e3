"""One attack on one capture, with its scores, as results.json holds it. docs/scores.md has the meanings."""

from typing import Annotated, Any, Literal

from pydantic import Field

from fedsim.store.redaction import ClientName, ClientNames, Public, Redact, Redactable, numbers_of

METRICS = {
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "best_rougeL": "Best ROUGE-L",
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
# A record counts as read from this ROUGE-L on.
READABLE = 80
# From this share of an update's energy on, noise can explain why an attack fails.
DROWNING_SHARE = 0.9

# What an attack gives, and what it was shown to give away.
Kind = Literal["text", "tokens", "membership"]
Interval = tuple[float, float]


class Scores(Redactable):
    """From 0 to 100. None where a score is undefined, which is never a score of 0."""

    rouge1: float | None = None
    rouge2: float | None = None
    rougeL: float | None = None
    best_rougeL: float | None = None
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
    # Whether a membership attack found it, at 1% false alarms.
    confirmed: bool | None = None


class Count(Redactable):
    exposed: int
    of: int


class Telltale(Redactable):
    """Of the tokens put out that no other record of the client holds, how many are in the batch."""

    right: int
    of: int
    p: float


class Separation(Redactable):
    """How well some scores tell members from other records. Both run from 0 to 1."""

    auc: float
    tpr_at_1pct_fpr: float


class Membership(Separation):
    auc_interval: Public[Interval]
    tpr_interval: Public[Interval]
    members: int
    non_members: int
    found: int
    p_value: float
    # The highest AUC that the test and its baselines leave open, at 95% confidence.
    auc_at_most: float
    baselines: Public[dict[str, Separation]]
    # Of a test that never reads the update, and whether that is too high for the two sides to be alike.
    blind_auc: float | None
    unlike: bool
    # Points of the ROC curve: the false-positive rate and the true-positive rate.
    roc: Public[list[Interval]]

    @property
    def best_auc(self) -> float:
        return max(each.auc for each in (self, *self.baselines.values()))


class Linking(Count):
    """How often the true value ranks first in its lineup. `rate` and `chance` run from 0 to 1."""

    rate: float
    chance: float
    p_value: float
    by_type: Public[dict[str, "Linking"]] = Field(default_factory=dict)


class Control(Redactable):
    """The same attack without the defenses. For a mean: its contributors' weakest leak and mean scores."""

    leak: Public[Kind | None]
    rougeL: float | None
    nerr: float | None
    token_recovery: float | None
    token_precision: float | None
    auc: float | None = None
    tpr_at_1pct_fpr: float | None = None
    p_value: float | None = None
    # What a defense's `allow_for` claimed, and the control's update showed to be untrue.
    false_claim: Public[str | None] = None


class Reach(Redactable):
    tokens: int
    steps: int


class Bound(Redactable):
    status: Public[Literal["ok", "not_applicable"]]
    reason: Public[str | None] = None
    fisher_trace: float | None = None
    relative_error: float | None = None
    assumed_noise: float | None = None
    trace_bound: float | None = None
    bayes_bound: float | None = None
    settings: Public[dict[str, int | float]]


class Outcome(Redactable):
    """What the pipeline says of an attack on a capture, without the truth."""

    attack: Public[str]
    options: Annotated[dict[str, Any], Redact(lambda options, _: numbers_of(options))]
    seed: int
    # Equal for attempts by the same code and settings, of which a later one replaces an earlier.
    signature: str = ""
    works_when: Public[str]
    client: ClientName
    contributors: ClientNames
    round: int
    defenses: Public[list[str]]
    tampered: bool
    knowledge: Public[list[str]]
    # False if the attack was told not to adapt, or some defense was not allowed for.
    adaptive: bool
    not_allowed_for: Public[list[str]]
    # The defenses from outside fedsim, whose own account of themselves the attack went by.
    trusted: Public[list[str]] = Field(default_factory=list)
    status: Public[Literal["ok", "not_applicable", "failed"]]
    reason: str | None = None
    notes: list[str] = Field(default_factory=list)
    seconds: float
    steps_run: int = 0
    texts: list[str] = Field(default_factory=list)
    # One entry a text or candidate, from the attacks that give them.
    confidence: list[float] | None = None
    certified: Public[list[bool] | None] = None
    # What a verdict needs: what the attack declares of itself, what hindered it, and the update's size.
    reach: Reach | None = None
    decisive: bool = False
    knows_no_records: bool = True
    tests_membership: bool = False
    # The rounds whose evidence such a test put together.
    pooled_rounds: Public[list[int]] = Field(default_factory=list)
    weaknesses: Public[list[str]] = Field(default_factory=list)
    cut_short: bool = False
    # How much of the update's energy is noise that the defenses declare.
    noise_share: float = 0.0
    local_steps: int = 1
    # None: the update is a gradient, or the attempt is of format 1.
    optimizer: Public[str | None] = None
    # None where the settings do not bound it, as under Poisson sampling.
    nominal_records: int | None = None


class Marking(Scores):
    """What the truth says of an outcome."""

    scored: bool = False
    chance: Scores = Scores()
    records: list[ScoredRecord] = Field(default_factory=list)
    # In the update.
    tokens: int | None = None
    true_records: int | None = None
    # How many records an attack on text took it to hold.
    returned_records: int | None = None
    # From the permutation test, corrected for this row's scores. None without other records to draw.
    p_value: float | None = None
    # Whether the client has too few records for that test to reach a verdict, and what counts instead.
    few_records: bool = False
    telltale: Telltale | None = None
    stands_clear: bool = False
    # Whether the truth bears out what the attack certified.
    proven: bool = False
    # Records that came back, and sensitive spans by their type.
    exposed_records: Count | None = None
    exposed_spans: Public[dict[str, Count]] = Field(default_factory=dict)
    membership: Membership | None = None
    linking: Linking | None = None
    bound: Bound | None = None
    embedding_error: float | None = None


class Row(Marking, Outcome):
    # The name of its folder under reconstructions/.
    id: Public[str]
    # The client's name in the folder's files. `client` differs where the truth gives another.
    stored_as: str = ""
    kind: Public[Kind | None] = None
    leak: Public[Kind | None] = None
    # How many tests its client's verdict looks at, which its p-values are multiplied by.
    tests: int = 1
    control: Control | None = None
    # A digest of all that the scores came from.
    scored_from: str = ""
    # In a study: the setting of its run.
    setting: Public[str] = ""

    def score(self, metric: str) -> float | None:
        if metric in MEMBERSHIP_METRICS:
            return getattr(self.membership, metric, None)
        return getattr(self, metric)

    def chance_of(self, metric: str) -> float | None:
        if metric in MEMBERSHIP_METRICS:
            return (0.5 if metric == "auc" else 0.01) if self.membership else None
        return getattr(self.chance, metric)
