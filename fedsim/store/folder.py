"""Where everything lies in a run folder."""

import itertools
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from fedsim.base.errors import InputError


def round_stem(client: str, round_number: int) -> str:
    return f"{client}-r{round_number}"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, out: Path | None) -> "RunFolder":
        """Claim `out`, or a new folder under runs/. Only its owner may enter: it holds private text."""
        try:
            path = out.absolute() if out else _make_dated_folder()
            refuse_existing(path)
            path.mkdir(parents=True, exist_ok=True, mode=0o700)
            path.chmod(0o700)
            # Of two runs that start on one empty folder, the second fails here.
            (path / "state").mkdir(mode=0o700)
        except OSError as error:
            raise InputError(
                f"Cannot create {error.filename}: {error.strerror}. Choose another output folder."
            ) from error
        return cls(path)

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def results(self) -> Path:
        return self.path / "results.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def control(self) -> "RunFolder":
        return RunFolder(self.path / "control")

    def bound(self, client: str, round_number: int) -> Path:
        return self.path / "bounds" / f"{round_stem(client, round_number)}.json"

    def claim(self, client: str, round_number: int) -> Path:
        """In a control: whether the client's defenses did to this update what they say they do."""
        return self.path / "claims" / f"{round_stem(client, round_number)}.json"

    @property
    def captures(self) -> Path:
        return self.path / "captures"

    @property
    def server_plan(self) -> Path:
        return self.path / "state" / "server.json"

    @property
    def progress(self) -> Path:
        return self.path / "state" / "progress.json"

    @property
    def model(self) -> Path:
        """The trained model. A run whose server does not learn has none."""
        return self.path / "model"

    @property
    def footprint(self) -> Path:
        return self.path / "state" / "footprint.json"

    @property
    def sources(self) -> Path:
        return self.path / "state" / "sources.json"

    def server_state(self, round_number: int) -> Path:
        return self.path / "state" / "server" / f"r{round_number}.safetensors"

    def client_plan(self, index: int) -> Path:
        return self.path / "state" / "clients" / f"{index}.json"

    @property
    def client_memories(self) -> Path:
        return self.path / "state" / "memory"

    def node_seed(self, client: str) -> Path:
        """On a deployed node: its private seed for this run."""
        return self.path / "state" / "seeds" / f"{client}.json"

    def canaries(self, client: str) -> Path:
        return self.path / "state" / "canaries" / f"{client}.safetensors"

    def defense_state(self, client: str, round_number: int) -> Path:
        """What the client's defenses kept after that round."""
        return self.path / "state" / "defenses" / client / f"{round_number}.safetensors"

    def defense_states(self, client: str) -> list[int]:
        return [int(file.stem) for file in self.defense_state(client, 0).parent.glob("*.safetensors")]

    @property
    def kept_replies(self) -> Path:
        """Each client's last reply, where its privacy budget paid for it."""
        return self.path / "state" / "replies"

    @property
    def client_log(self) -> Path:
        return self.path / "logs" / "clients.log"

    @property
    def checkpoints(self) -> Path:
        return self.path / "state" / "checkpoints"

    def truth(self, client: str, round_number: int) -> Path:
        return self.path / "truth" / f"{round_stem(client, round_number)}.json"

    def participation(self, client: str, round_number: int) -> Path:
        return self.path / "truth" / "participation" / f"{round_stem(client, round_number)}.json"

    def holdings(self, client: str) -> Path:
        return self.path / "truth" / "records" / f"{client}.json"

    def tallies(self, client: str, round_number: int) -> Path:
        return self.path / "truth" / "evaluation" / f"{round_stem(client, round_number)}.json"

    def seen(self, client: str) -> Path:
        return self.path / "truth" / "seen" / f"{client}.json"

    @property
    def reconstructions(self) -> Path:
        return self.path / "reconstructions"


def refuse_existing(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(path.name != ".lock" for path in out.iterdir())):
        raise InputError(
            f"{out} exists already, and a run never overwrites anything. Choose another output folder, "
            "add --resume to continue a run, or use `fedsim attack` to attack it again."
        )


def _make_dated_folder() -> Path:
    stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in itertools.count(1):
        path = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}").absolute()
        path.parent.mkdir(exist_ok=True)
        try:
            path.mkdir(mode=0o700)
        except FileExistsError:
            continue
        return path
    raise AssertionError("unreachable")
