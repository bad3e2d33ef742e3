"""The model of results.json. Scoring writes it, and verdicts, the gate, the report and studies read it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedsim.base.files import FORMAT, read_json, write_json
from fedsim.config.validation import validate
from fedsim.store.attack_result import SERVER
from fedsim.store.evidence import Count, Kind
from fedsim.store.plots import Plot
from fedsim.store.redaction import Aliases, ByClient, ClientName, Public, Redact, Redactable, numbers_of
from fedsim.store.rows import Row

Answer = Literal["leaks", "no leak found", "inconclusive"]
LEAKS: Answer = "leaks"
NO_LEAK_FOUND: Answer = "no leak found"
INCONCLUSIVE: Answer = "inconclusive"
Harm = Literal["text", "words", "membership", "linking"]
Status = Literal["running", "complete", "failed", "interrupted"]

# Paths, columns, patterns and label names may all say something of the data.
_PUBLIC_CONFIG = (
    *(
        "task",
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
)
# The file has these keys only where they apply.
_OPTIONAL = ("study", "baseline", "redacted")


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


class Verdict(Redactable):
    """A client's verdict as it is stored. Its sentences never quote a record."""

    client: ClientName
    observer: Public[str] = SERVER
    verdict: Public[Answer]
    leak: Public[Kind | None] = None
    # The smallest of its tests', corrected for their number.
    p_value: float | None = None
    reasons: Public[list[str]]
    # Why there may be a leak, or a larger one, than the scores show.
    doubts: Public[list[str]] = Field(default_factory=list)
    remedies: Public[list[str]] = Field(default_factory=list, alias="try")
    findings: Public[dict[Harm, Finding]] = Field(default_factory=dict)
    setting: Public[str] = ""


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
    unit: Public[Literal["record"]] = "record"
    scope: Public[Literal["run", "ledger"]] = "run"
    # With 95% confidence. None without canaries.
    epsilon_lower_bound: float | None = None
    canaries: Canaries | None = None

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
    defenses: Public[list[str]] = Field(default_factory=list)
    bytes_sent: int = 0
    privacy: Privacy | None = None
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


def _is_none(value: object) -> bool:
    return value is None


class HeldOutScores(HeldOut):
    """The task's metric, and beside it those that apply. Formats 1 and 2 have none of them."""

    # The best score of giving every record the same answer.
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

    @model_validator(mode="after")
    def _with_scope_of_epsilon(self) -> Self:
        """Formats 1 and 2 did not state it."""
        for client in self.clients:
            if client.privacy and self.config.get("privacy_ledger"):
                client.privacy.scope = "ledger"
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        return validate(cls, read_json(path), str(path))

    def save(self, path: Path) -> None:
        write_json(path, self.as_data(), indent=1)

    def as_data(self) -> dict[str, Any]:
        fields = self.model_dump(mode="json", by_alias=True)
        return {
            "format": FORMAT,
            **{key: value for key, value in fields.items() if value or key not in _OPTIONAL},
        }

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
        return [
            f"The privacy claim of client '{client.name}' is false: {client.privacy.refutation}. Check its "
            "defense's clipping, noise and accounting."
            for client in self.clients
            if client.privacy and client.privacy.refutation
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
