"""The model of results.json. Scoring writes it, and verdicts, the gate, the report and studies read it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedsim.base.files import FORMAT, read_with_format, write_json
from fedsim.config.schema import DEFAULT_RISK_LIMIT
from fedsim.config.validation import validate
from fedsim.store.attack_result import OBSERVERS, SERVER
from fedsim.store.evidence import Count, Interval, Kind
from fedsim.store.plots import Plot
from fedsim.store.redaction import Aliases, ByClient, ClientName, Public, Redact, Redactable, numbers_of
from fedsim.store.rows import Row

Answer = Literal["leaks", "no leak found", "inconclusive", "within limit"]
LEAKS: Answer = "leaks"
NO_LEAK_FOUND: Answer = "no leak found"
INCONCLUSIVE: Answer = "inconclusive"
WITHIN_LIMIT: Answer = "within limit"
# The answers that pass a gate.
PASSING = (NO_LEAK_FOUND, WITHIN_LIMIT)
Harm = Literal["text", "words", "membership", "linking", "extraction"]
Status = Literal["running", "complete", "failed", "interrupted"]

# Paths, columns, patterns and label names may all say something of the data.
_PUBLIC_CONFIG = (
    *(
        "task",
        "answers_only",
        "language",
        "split",
        "rounds",
        "evaluate_every",
        "batch_size",
        "max_length",
        "dropout",
        "upload",
    ),
    *("server", "training", "seed", "device", "runtime", "capture", "control", "baseline", "bounds", "head"),
    "risk_limit",
    "observers",
)
_FIRST_FORMAT_WITH_SUMS = 4
# The file has these keys only where they apply.
_OPTIONAL = ("study", "baseline", "redacted", "other_observers", "skipped")
# The file's lists that make up `Results.attacks`.
_LISTS_OF_ROWS = ("attacks", "other_observers", "skipped")


class Finding(Redactable):
    """One kind of harm, counted in the round where it is greatest."""

    verdict: Public[Answer]
    summary: Public[str]
    # Whose update was counted. The clients of a mean share theirs.
    update: Annotated[str | None, Redact(lambda name, aliases: aliases[name])] = None
    round: int | None = None
    records: Count | None = None
    by_type: Public[dict[str, Count]] = Field(default_factory=dict)
    # The same without the defenses.
    control: "Finding | None" = None

    @staticmethod
    def counted_once(findings: Iterable["Finding | None"]) -> list["Finding"]:
        """Of several clients' findings on one harm, those that can be summed."""
        return list({(each.update, each.round): each for each in findings if each and each.update}.values())


class Guarantee(Redactable):
    """What differential privacy proves of a client's whole training, against one observer."""

    epsilon: float
    delta: float
    unit: Public[Literal["record", "person"]]
    # Of 100 people, the most that any attack can confirm at 1% false alarms.
    ceiling: float


class Risk(Redactable):
    """Of 100 people whose data was used, how many an attack confirmed at 1% false alarms."""

    measured: float
    # At 95% confidence, allowing for the error of the threshold. Its lower end is the floor.
    interval: Public[Interval]
    # Of 100 other people, how many that threshold accuses on average. Over 1 with under 99 of them.
    false_alarms: float
    # Those who were tested: whose data was used, and whose was not.
    people: int
    unused_people: int
    # Under 1 beside a ceiling, if sampling left people out. Those count as confirmed by chance.
    share_drawn: float = 1.0


class ObserverVerdict(Redactable):
    """What one observer can learn of one client's whole training. Its sentences never quote a record."""

    verdict: Public[Answer]
    leak: Public[Kind | None] = None
    # The smallest of its tests', each corrected.
    p_value: float | None = None
    reasons: Public[list[str]]
    # Why there may be a leak, or a larger one, than the scores show.
    doubts: Public[list[str]] = Field(default_factory=list)
    remedies: Public[list[str]] = Field(default_factory=list, alias="try")
    # Rounds that no test covered, and attacks that were skipped.
    untested: Public[list[str]] = Field(default_factory=list)
    findings: Public[dict[Harm, Finding]] = Field(default_factory=dict)
    # None where it was not measured, or is not proved.
    risk: Risk | None = None
    guarantee: Guarantee | None = None
    # How the floor shows that the guarantee is false, if it does.
    refutation: Public[str | None] = None


class ReadValue(Redactable):
    """A marked value, and the part of it that a rewriting left and an attack put out."""

    type: str
    value: str
    read: str
    # If not, its tokens were listed in no order.
    in_its_record: bool


class Identifiers(Redactable):
    """Counts of distinct values, in the records that a client trained on in any round."""

    marked: int
    missed: int
    missed_in_part: int
    # Of those that were missed, whole or in part, and that an attacked update held.
    read: Count
    read_as_words: int
    # Not missed, but the defenses' `read_back` gave them away. It is the most of any one attack.
    read_back: int
    values_read: list[ReadValue] = Field(default_factory=list)


class Rewriting(Redactable):
    """What a client's rewriting of its records leaves to the server."""

    identifiers: Identifiers
    # What was read of the rewritten text, and whether a record's own value was picked from a lineup.
    text: Finding
    lineup: Finding


def _is_none(value: object) -> bool:
    return value is None


class Verdict(ObserverVerdict):
    """A client's verdict against the server, which counts what the other observers found, and each one's."""

    client: ClientName
    observer: Public[str] = SERVER
    observers: Public[dict[str, ObserverVerdict]] = Field(default_factory=dict)
    setting: Public[str] = ""
    rewriting: Rewriting | None = Field(None, exclude_if=_is_none)

    @model_validator(mode="after")
    def _with_every_observer(self) -> Self:
        """Formats 1 to 3 judged the server alone."""
        own = {
            field.alias or name: getattr(self, name) for name, field in ObserverVerdict.model_fields.items()
        }
        reasons = ["Nothing tested what this observer can learn."]
        untested = {"verdict": INCONCLUSIVE, "reasons": reasons, "doubts": reasons}
        for name in (name for name in OBSERVERS if name not in self.observers):
            self.observers[name] = ObserverVerdict.model_validate(own if name == SERVER else untested)
        return self


class Canaries(Redactable):
    count: int
    # The lower bound that they would give if every guess were right.
    ceiling: float
    # As measured on the canaries. None where the noise hides them.
    noise_multiplier: float | None
    noise_too_small: bool
    # A claimed epsilon below this is false, at a level that is corrected over the run's clients.
    refutes_below: float = 0.0


class Privacy(Redactable):
    # None: unbounded.
    epsilon: float | None
    delta: float
    accountant: Public[str]
    noise_multiplier: float
    sample_rate: float
    steps: int
    history: Public[list[tuple[float, float, int]]]
    # What epsilon protects, and whether it counts this run alone or all runs on a ledger.
    unit: Public[Literal["record", "person"]] = "record"
    scope: Public[Literal["run", "ledger"]] = "run"
    # With 95% confidence. None without canaries.
    epsilon_lower_bound: float | None = None
    canaries: Canaries | None = None
    # The ceiling that the account claims, whether or not it is taken as a guarantee.
    ceiling: float | None = None

    @property
    def claim(self) -> Guarantee | None:
        if self.epsilon is None or self.ceiling is None:
            return None
        return Guarantee(epsilon=self.epsilon, delta=self.delta, unit=self.unit, ceiling=self.ceiling)

    @property
    def refutation(self) -> str | None:
        """How the canaries show that the account is false, if they do."""
        if self.epsilon is None or self.canaries is None:
            return None
        booked = f"it booked epsilon {self.epsilon:.3g}"
        if self.canaries.refutes_below > self.epsilon:
            return f"{booked}, but its canaries show at least {self.canaries.refutes_below:.3g}"
        if self.canaries.noise_too_small:
            return (
                f"{booked} for a noise multiplier of {self.noise_multiplier:.3g}, but its canaries met "
                f"one of {self.canaries.noise_multiplier:.3g}"
            )
        return None


class ClientSummary(Redactable):
    name: ClientName
    synthetic: bool = False
    # By split. Of a client on another host, only the name is known.
    records: Public[dict[str, int] | None] = None
    # By split too. None in formats 1 to 3.
    people: Public[dict[str, int] | None] = None
    defenses: Public[list[str]] = Field(default_factory=list)
    bytes_sent: int = 0
    # `record`: nothing says whose the records are. None: unknown.
    unit: Public[Literal["record", "person"] | None] = None
    privacy: Privacy | None = None
    # By observer. One that is missing has none.
    guarantees: Public[dict[str, Guarantee]] = Field(default_factory=dict)
    # Why its differential privacy gives none. It follows "because".
    no_guarantee: Public[str | None] = None
    setting: Public[str] = ""


class Reply(Redactable):
    defenses: Public[list[str]]
    bytes_sent: int


class Round(Redactable):
    round: int
    replies: ByClient[Reply]
    # Clients that were asked and did not contribute, each with a reason that may quote its data.
    dropped: Annotated[
        dict[str, str], Redact(lambda reasons, aliases: {aliases[name]: "withheld." for name in reasons})
    ] = Field(default_factory=dict)
    rounding_error: float | None = None


class HeldOut(Redactable):
    dev: float | None = None
    test: float | None = None


class HeldOutScores(HeldOut):
    """The task's metric, and beside it those that apply. Formats 1 and 2 have none of them."""

    # The best score of giving every record the same answer, or the base model's perplexity.
    trivial: HeldOut | None = Field(None, exclude_if=_is_none)
    macro_f1: HeldOut | None = Field(None, exclude_if=_is_none)
    # The score of the model's own answers, dealt out at random.
    chance: HeldOut | None = Field(None, exclude_if=_is_none)


class Evaluation(HeldOutScores):
    round: int
    clients: ByClient[HeldOutScores]


class Utility(HeldOutScores):
    metric: Public[str | None] = None
    value: float | None = None
    history: Public[list[Evaluation]] = Field(default_factory=list)

    @property
    def is_perplexity(self) -> bool:
        return self.metric == "perplexity"

    def merit(self, score: float | None) -> float:
        """From 0 to 100, and higher is better. For a perplexity: the typical chance of the true token."""
        return 100 / score if score and self.is_perplexity else score or 0.0


class Table(Redactable):
    headings: Public[list[str]]
    rows: list[list[str]]
    caption: Public[str]

    def redacted(self, aliases: Aliases) -> Self:
        rows = [
            [
                aliases.get(cell, "") if heading == "client" else cell
                for heading, cell in zip(self.headings, row, strict=True)
            ]
            for row in self.rows
        ]
        return self.model_copy(update={"rows": rows})


class StudySummary(Redactable):
    title: Public[str]
    question: Public[str]
    reductions: Public[str]
    scale: Public[str]
    command: str | None = None
    definition: dict[str, Any] | None = None
    answer: Public[str]
    table: Table
    figures: list[dict[str, Any]] | None = None
    plots: Public[list[Plot]]

    def redacted(self, aliases: Aliases) -> Self:
        copy = super().redacted(aliases)
        if "client" in self.table.headings and any(name != alias for name, alias in aliases.items()):
            copy.plots = []
        return copy


def _public_config(config: dict[str, Any], aliases: Aliases) -> dict[str, Any]:
    shown = {key: config[key] for key in _PUBLIC_CONFIG if key in config}
    if not shown:
        return {}
    plugins = {
        kind: [{"name": entry["name"].rpartition(":")[2], **numbers_of(entry)} for entry in config[kind]]
        for kind in ("defenses", "attacks")
    }
    return {
        **shown,
        "model": "a local model" if config["model"].startswith("/") else config["model"],
        **plugins,
    }


def _counted(warnings: list[str], aliases: Aliases) -> list[str]:
    return [f"{len(warnings)} warnings were withheld, since they may quote the data."] if warnings else []


class Results(Redactable):
    status: Public[Status] = "complete"
    error: str | None = None
    # When the run began, or else the first attack, in ISO format.
    date: Public[str | None] = None
    path: str | None = None
    config: Annotated[dict[str, Any], Redact(_public_config)] = Field(default_factory=dict)
    versions: Public[dict[str, str | None]] = Field(default_factory=dict)
    private_seed_fixed: bool = False
    warnings: Annotated[list[str], Redact(_counted)] = Field(default_factory=list)
    utility: Utility = Utility()
    baseline: Utility | None = None
    clients: Public[list[ClientSummary]] = Field(default_factory=list)
    rounds: Public[list[Round]] = Field(default_factory=list)
    verdicts: Public[list[Verdict]] = Field(default_factory=list)
    attacks: Public[list[Row]] = Field(default_factory=list)
    controls: Public[list[Row]] = Field(default_factory=list)
    study: StudySummary | None = None
    is_redacted: bool = Field(False, alias="redacted")

    @model_validator(mode="before")
    @classmethod
    def _with_all_rows_together(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        rest = {key: value for key, value in fields.items() if key not in _LISTS_OF_ROWS}
        return {**rest, "attacks": [row for key in _LISTS_OF_ROWS for row in fields.get(key, ())]}

    @model_validator(mode="after")
    def _with_scope_of_epsilon(self) -> Self:
        """Formats 1 and 2 did not state it."""
        for client in self.clients:
            if client.privacy and self.config.get("privacy_ledger"):
                client.privacy.scope = "ledger"
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        version, fields = read_with_format(path)
        results = validate(cls, fields, str(path))
        if results.verdicts and version < _FIRST_FORMAT_WITH_SUMS:
            results.verdicts = list(map(results._for_the_whole_training, results.verdicts))
        return results

    def _for_the_whole_training(self, verdict: Verdict) -> Verdict:
        """An earlier format spoke for the captured rounds alone, and not every folder can be judged anew."""
        if (
            verdict.verdict != NO_LEAK_FOUND
            or sum(verdict.client in each.replies for each in self.rounds) == 1
        ):
            return verdict
        reasons = [
            "An earlier release found no leak in the captured rounds, and did not test all rounds together."
        ]
        findings = {
            harm: each.model_copy(update={"verdict": INCONCLUSIVE}) for harm, each in verdict.findings.items()
        }
        changed = {"verdict": INCONCLUSIVE, "reasons": reasons, "doubts": reasons, "findings": findings}
        return Verdict.model_validate({**verdict.model_dump(by_alias=True, exclude={"observers"}), **changed})

    def save(self, path: Path) -> None:
        # Indenting is slow, and a running job rewrites the file after each attack.
        write_json(path, self.as_data(), indent=None if self.status == "running" else 1)

    def as_data(self) -> dict[str, Any]:
        fields = self.model_dump(mode="json", by_alias=True)
        ran = [row for row in fields["attacks"] if row["status"] != "skipped"]
        # One row a client, round and attack: the server's, or where there are none, the first observer's.
        main = min((row["observer"] for row in ran), key=OBSERVERS.index, default=SERVER)
        fields["skipped"] = [row for row in fields["attacks"] if row["status"] == "skipped"]
        fields["attacks"] = [row for row in ran if row["observer"] == main]
        fields["other_observers"] = [row for row in ran if row["observer"] != main]
        return {
            "format": FORMAT,
            **{key: value for key, value in fields.items() if value or key not in _OPTIONAL},
        }

    @property
    def risk_limit(self) -> float:
        return float(self.config.get("risk_limit", DEFAULT_RISK_LIMIT))

    @property
    def attendance(self) -> list[str]:
        """Who dropped out, and how small a crowd that left. Empty where nobody did."""
        lines = []
        for name in dict.fromkeys(name for round_record in self.rounds for name in round_record.dropped):
            missed = [each for each in self.rounds if name in each.dropped]
            rounds = f"round{'s' if len(missed) > 1 else ''} {', '.join(str(each.round) for each in missed)}"
            reason = missed[0].dropped[name]
            lines.append(f"Client '{name}' did not contribute to {rounds}. The first reason: {reason}")
        if not lines:
            return []
        smallest = min(self.rounds, key=lambda each: len(each.replies))
        crowd = f"The smallest crowd of any round was {len(smallest.replies)}, in round {smallest.round}."
        return [f"{crowd} A mean hides a client only among those who contribute to it.", *lines]

    @property
    def false_claims(self) -> list[str]:
        by_canaries = [(each.name, each.privacy.refutation) for each in self.clients if each.privacy]
        by_floor = {
            verdict.client: each.refutation
            for verdict in self.verdicts
            for each in reversed(verdict.observers.values())
            if each.refutation
        }
        return [
            f"The privacy claim of client '{name}' is false: {refutation}. Check its defense's clipping,"
            " noise and accounting."
            for name, refutation in (*by_canaries, *by_floor.items())
            if refutation
        ]

    def without_private_text(self) -> Self:
        """A client that `partition` made is numbered, since its name is a value in the data."""
        rows, chosen = [*self.attacks, *self.controls], self.config.get("clients", {})
        names = [
            *(each.name for each in self.clients),
            *(name for row in rows for name in row.update.contributors),
        ]
        aliases = {
            name: name if name in chosen or re.fullmatch(r"node-\d+", name) else f"client {place}"
            for place, name in enumerate(dict.fromkeys([*names, *(each.client for each in self.verdicts)]), 1)
        }
        aliases |= {row.client: "+".join(aliases[name] for name in row.update.contributors) for row in rows}
        return self.redacted(aliases).model_copy(update={"is_redacted": True})
