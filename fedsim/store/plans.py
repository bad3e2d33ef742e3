"""What the server and each client are told before a run. The server's plan holds nothing private."""

import random
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from fedsim.base.files import read_json, write_json
from fedsim.base.options import Options
from fedsim.base.seeds import derive_seed
from fedsim.config.schema import Device, LongText, PluginEntry, ServerSettings
from fedsim.config.validation import validate
from fedsim.data.records import Language
from fedsim.data.tasks import TaskName
from fedsim.store.folder import RunFolder
from fedsim.training.settings import Training


class Stored(Options):
    """Settings that live in one JSON file."""

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path) -> Self:
        return validate(cls, read_json(path), str(path))


class ModelPlan(Stored):
    """The model that the federation agreed on."""

    name: str
    task: TaskName
    language: Language
    labels: tuple[str, ...]
    tunings: tuple[PluginEntry, ...] = ()
    seed: int = 0
    # Random. Captures and truth carry it, so that another run's files are not taken for this one's.
    run_id: str | None = Field(None, pattern=r"^[0-9a-f]{16}$")
    new_head: bool = False
    # The config's, so that files of candidates are read as the clients' were.
    label_map: dict[str, str | None] = Field(default_factory=dict)
    # Whether records may be pairs of texts.
    pairs: bool = False
    # False for another app that gives its pairs no token_type_ids.
    segment_ids: bool = True
    long_text: LongText | None = None
    answers_only: bool = False
    chat_template: str | None = None
    # The settings of an adapter that the model came with, and where its tensors are.
    adapter: dict[str, Any] | None = None
    adapter_folder: str | None = None


class MaskingSettings(Options):
    """The settings of secure aggregation.

    Args:
        clipping_range, max_weight, shares: As in Flower's SecAgg+ workflow.
    """

    clipping_range: float
    max_weight: int
    shares: int


class ServerPlan(Stored):
    model: ModelPlan
    server: ServerSettings
    clients: tuple[str, ...]
    rounds: int
    # The rounds with whole captures, if nobody drops out.
    capture_rounds: tuple[int, ...]
    # Which one of each client's rounds is captured. None: all of `capture_rounds`.
    capture_only: Literal["first", "last"] | None = None
    evaluate_rounds: tuple[int, ...]
    max_length: int | None = None
    # The attacks that change the outgoing model.
    tampering: tuple[PluginEntry, ...] = ()
    # The longest wait for the next reply, in seconds.
    timeout: float = 3600
    masking: MaskingSettings | None = None
    # For central DP's noise, where an experiment fixes it. None: the system's own randomness.
    noise_seed: int | None = Field(None, repr=False)

    @property
    def clients_per_round(self) -> int:
        return self.server.clients_per_round or len(self.clients)

    @property
    def captures(self) -> int:
        """How many replies are kept whole."""
        if self.masking:
            return len(self.capture_rounds)
        if self.capture_only:
            return len(self.round_of_each(self.capture_only))
        return len(self.capture_rounds) * self.clients_per_round

    def sampled(self, round_number: int) -> list[str]:
        """The sample follows from the public seed and the round alone, so a resumed run draws the same."""
        rng = random.Random(derive_seed(self.model.seed, "sample", round_number))
        return rng.sample(self.clients, self.clients_per_round)

    def round_of_each(self, which: Literal["first", "last"]) -> dict[str, int]:
        numbers = range(1, self.rounds + 1) if which == "last" else range(self.rounds, 0, -1)
        return {name: number for number in numbers for name in self.sampled(number)}


class ClientPlan(Stored):
    name: str
    model: ModelPlan
    training: Training
    defenses: tuple[PluginEntry, ...]
    rounds: int
    truth_rounds: tuple[int, ...]
    device: Device
    private_seed: int = Field(repr=False)
    fixed_seed: bool = False
    memory_file: Path
    # What its replies weigh in the server's mean. None: its batch size.
    examples: int | None = None
    gradient_canaries: int = 0
    # Whether it writes down whose records each step drew. A deployed node does not.
    records_participation: bool = True
    # Records as `Record.to_json` gives them, under train, dev, test and spare.
    records: dict[str, list[dict[str, Any]]] = Field(repr=False)


class Progress(Stored):
    """What the server has done so far. It rewrites the file after every round."""

    # One entry a round: each client's defenses and bytes sent, and why any dropped out.
    rounds: list[dict[str, Any]] = Field(default_factory=list)
    evaluations: list[dict[str, Any]] = Field(default_factory=list)
    captures: list[str] = Field(default_factory=list)
    roll_called: bool = False
    # Whether any node said that its private seed is fixed.
    fixed_seed: bool = False
    finished: bool = False
    error: str | None = None

    @classmethod
    def of(cls, folder: RunFolder) -> "Progress":
        return cls.load(folder.progress) if folder.progress.exists() else cls()
