"""One attack on one update: what was attacked and how, what came of it, and the evidence."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from fedsim.store.evidence import (
    MEMBERSHIP_METRICS,
    ExtractionEvidence,
    Frozen,
    Kind,
    LinkingEvidence,
    MembershipEvidence,
    RewrittenEvidence,
    TextEvidence,
    WordEvidence,
)
from fedsim.store.redaction import ClientName, ClientNames, Public, Redact, numbers_of

# Who is looking: the server, a fellow client, or anyone with the final model and the public base.
SERVER, CLIENT, RELEASED = OBSERVERS = ("server", "client", "released")


class Method(Frozen):
    """The attack, and what it declares of itself."""

    attack: Public[str]
    options: Annotated[dict[str, Any], Redact(lambda options, _: numbers_of(options))]
    seed: int
    # Equal for attempts by the same code and settings, of which a later one replaces an earlier.
    signature: str = ""
    works_when: Public[str]
    knowledge: Public[list[str]]
    decisive: bool = False
    knows_no_records: bool = True
    tests_membership: bool = False

    @property
    def reads_text(self) -> bool:
        """Whether it puts out text or tokens, and is neither a test of membership nor one of extraction."""
        return not self.tests_membership and "prompts" not in self.knowledge


class Update(Frozen):
    """The change of the weights that an observer saw, with its public settings."""

    observer: Public[str] = SERVER
    client: ClientName
    contributors: ClientNames
    round: int
    # Whether it is what all the rounds in `pooled_rounds` add up to. `round` is then the last of them.
    summed: bool = False
    defenses: Public[list[str]]
    tampered: bool
    local_steps: int = 1
    # None: the update is a gradient, or the attempt is of format 1.
    optimizer: Public[str | None] = None
    # None where the settings do not bound it, as under Poisson sampling.
    nominal_records: int | None = None


class Reach(Frozen):
    tokens: int
    steps: int


class Outcome(Frozen):
    """What the attack returned, and whether it had a fair chance. The truth has no part in it."""

    status: Public[Literal["ok", "not_applicable", "skipped", "failed"]]
    reason: str | None = None
    notes: list[str] = Field(default_factory=list)
    seconds: float
    steps_run: int = 0
    texts: list[str] = Field(default_factory=list)
    # One entry a text or candidate, from the attacks that give them.
    confidence: list[float] | None = None
    certified: Public[list[bool] | None] = None
    # The rounds whose evidence a test of membership put together.
    pooled_rounds: Public[list[int]] = Field(default_factory=list)
    # False if the attack was told not to adapt, or some defense was not allowed for.
    adaptive: bool
    not_allowed_for: Public[list[str]]
    # The defenses from outside fedsim, whose own account of themselves the attack went by.
    trusted: Public[list[str]] = Field(default_factory=list)
    # How much of the update's energy is noise that the defenses declare.
    noise_share: float = 0.0
    reach: Reach | None = None
    weaknesses: Public[list[str]] = Field(default_factory=list)
    cut_short: bool = False

    @property
    def reason_for_a_log(self) -> str | None:
        """The message of an attack's error may quote a candidate, or what it recovered."""
        kind, has_message, _ = (self.reason or "").partition(": ")
        return (
            f"{kind}. Its message is in results.json."
            if self.status == "failed" and has_message
            else self.reason
        )


class Size(Frozen):
    """What the truth says that the update holds."""

    tokens: int
    # Distinct ones, and counted once for each step that used them.
    true_records: int | None = None
    record_uses: int | None = None


class Bound(Frozen):
    status: Public[Literal["ok", "not_applicable"]]
    reason: Public[str | None] = None
    fisher_trace: float | None = None
    relative_error: float | None = None
    assumed_noise: float | None = None
    trace_bound: float | None = None
    bayes_bound: float | None = None
    settings: Public[dict[str, int | float]]


class Control(Frozen):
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


class AttackResult(Frozen):
    # The name of its folder under reconstructions/.
    id: Public[str]
    method: Method
    update: Update
    outcome: Outcome
    # What the attack puts out. None unless its status is `ok`.
    kind: Public[Kind | None] = None
    # These need the truth.
    size: Size | None = None
    evidence: TextEvidence | WordEvidence | MembershipEvidence | ExtractionEvidence | None = None
    linking: LinkingEvidence | None = None
    bound: Bound | None = None
    embedding_error: float | None = None
    # From `mark_leaks`: what it shows to leak, and the factor that its p-values are multiplied by.
    leak: Public[Kind | None] = None
    tests: int = 1
    control: Control | None = None
    # The client's name in the folder's files. `client` differs where the truth gives another.
    stored_as: str = ""
    # A digest of all that the evidence came from.
    scored_from: str = ""
    # In a study: the setting of its run.
    setting: Public[str] = ""

    @property
    def attack(self) -> str:
        return self.method.attack

    @property
    def client(self) -> str:
        return self.update.client

    @property
    def round(self) -> int:
        return self.update.round

    @property
    def rounds_seen(self) -> list[int]:
        """Those that the attacked update is made of."""
        return (self.update.summed and self.outcome.pooled_rounds) or [self.round]

    @property
    def words(self) -> WordEvidence | None:
        return self.evidence if isinstance(self.evidence, WordEvidence) else None

    @property
    def text(self) -> TextEvidence | None:
        return self.evidence if isinstance(self.evidence, TextEvidence) else None

    @property
    def rewritten(self) -> RewrittenEvidence | None:
        return self.words.rewritten if self.words else None

    @property
    def membership(self) -> MembershipEvidence | None:
        return self.evidence if isinstance(self.evidence, MembershipEvidence) else None

    @property
    def extraction(self) -> ExtractionEvidence | None:
        return self.evidence if isinstance(self.evidence, ExtractionEvidence) else None

    @property
    def is_certified(self) -> bool:
        return any(self.outcome.certified or ())

    @property
    def is_beyond_reach(self) -> bool:
        """Whether the update holds more tokens than the attack is known to work for."""
        return bool(self.outcome.reach and self.size and self.size.tokens > self.outcome.reach.tokens)

    def score(self, metric: str) -> float | None:
        holder = self.membership if metric in MEMBERSHIP_METRICS else self.words and self.words.scores
        return getattr(holder, metric, None)

    def chance_of(self, metric: str) -> float | None:
        if metric in MEMBERSHIP_METRICS:
            return (0.5 if metric == "auc" else 0.01) if self.membership else None
        return getattr(self.words and self.words.chance, metric, None)


def known_to(observer: str, results: Iterable[AttackResult]) -> list[AttackResult]:
    """An observer sees all that the later ones of `OBSERVERS` do, so their results count for it too."""
    return [each for each in results if each.update.observer in OBSERVERS[OBSERVERS.index(observer) :]]
