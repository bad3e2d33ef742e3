"""The captures that the benchmark works on."""

import itertools
from pathlib import Path
from typing import Literal

from pydantic import Field

from experiments.bench.untrained import untrained_bert
from fedsim import Observation, Training
from fedsim.attack.local_run import LocalRun
from fedsim.attack.observation import CaptureFolder
from fedsim.base.options import Options
from fedsim.base.tensors import choose_device
from fedsim.config.schema import DEFAULT_MODELS, Device
from fedsim.data.records import Record
from fedsim.defense.agreed import AgreedModel

Part = Literal["steps", "stacks", "memory", "attack"]
_SENTENCE = "the nurse who called the lawyer had lost her keys"


class Settings(Options):
    # `random` builds an untrained BERT-base, for a machine with no model hub.
    model: str = DEFAULT_MODELS["en"]
    device: Device = "auto"
    precision: Literal["float32", "bfloat16"] = "float32"
    parts: tuple[Part, ...] = ("steps", "stacks", "memory", "attack")
    repeats: int = Field(5, ge=1)
    # The whole attack: its sentence, and LAMP's options.
    text: str = Field(_SENTENCE, min_length=1)
    lamp: dict[str, object] = Field(default_factory=dict)


class Workload:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self.settings, self.device = settings, choose_device(settings.device)
        name = untrained_bert(scratch / "model", _SENTENCE) if settings.model == "random" else settings.model
        plan = AgreedModel(name=name, task="classification", language="en", labels=("no", "yes"))
        self._local_run = LocalRun(scratch / "run", plan, device=settings.device)
        self.folder = self._local_run.folder

    def of_length(self, tokens: int, variant: int = 0) -> Observation:
        """One record of exactly `tokens` tokens."""
        words = itertools.islice(itertools.cycle(_SENTENCE.split()), variant, variant + tokens)
        return self.of_text(f"{tokens}-{variant}", " ".join(words), tokens)

    def of_text(self, name: str, text: str, max_length: int = 256) -> Observation:
        if not self.folder.truth(name, 1).exists():
            self._local_run.capture(
                name, [Record(text, "yes")], Training(batch_size=1, max_length=max_length, dropout=0)
            )
        return find_observation(self.folder.captures, name)


def find_observation(captures: Path, client: str) -> Observation:
    return next(each for each in CaptureFolder(captures).observations() if each.client == client)
