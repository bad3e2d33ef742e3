"""What the server and each client are told before a run. The server's plan holds nothing private."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field

from fedsim.config.schema import Device, PluginEntry, ServerSettings
from fedsim.config.validation import validate
from fedsim.data.records import Language, Task
from fedsim.defense.loading import load_tunings
from fedsim.models import Model, build_model
from fedsim.options import Options
from fedsim.store.files import read_json, write_json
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
    task: Task
    language: Language
    labels: tuple[str, ...]
    tunings: tuple[PluginEntry, ...] = ()
    seed: int = 0

    def build(self) -> Model:
        return build_model(self.name, self.task, self.labels, load_tunings(self.tunings), self.seed)


class ServerPlan(Stored):
    model: ModelPlan
    server: ServerSettings
    clients: tuple[str, ...]
    rounds: int
    capture_rounds: tuple[int, ...]
    evaluate_rounds: tuple[int, ...]
    # The attacks that change the outgoing model.
    tampering: tuple[PluginEntry, ...] = ()


class ClientPlan(Stored):
    name: str
    model: ModelPlan
    training: Training
    defenses: tuple[PluginEntry, ...]
    rounds: int
    truth_rounds: tuple[int, ...]
    device: Device
    private_seed: int = Field(repr=False)
    memory_file: Path
    # Records as `Record.to_json` gives them, under train, dev and test.
    records: dict[str, list[dict[str, Any]]] = Field(repr=False)


class Progress(Stored):
    """What the server has done so far. It rewrites the file after every round."""

    # One entry a round: each client's defenses and bytes sent.
    rounds: list[dict[str, Any]] = Field(default_factory=list)
    evaluations: list[dict[str, Any]] = Field(default_factory=list)
    captures: list[str] = Field(default_factory=list)
    error: str | None = None
