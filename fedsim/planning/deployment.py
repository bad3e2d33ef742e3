"""A config as a deployed federation reads it: what trains, and nothing of the audit."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import RootModel

from fedsim.base.errors import InputError
from fedsim.config.loading import anchored, load_config, read_settings
from fedsim.config.schema import ClientEntry, Config, Count
from fedsim.config.validation import validate
from fedsim.data.clients import ClientData
from fedsim.data.records import Record, Splits, with_ids
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.stacking import client_stack, reports_epsilon
from fedsim.models.hub import hub_access
from fedsim.planning.model import fixed_labels, plan_model, read_checkpoint
from fedsim.planning.run import read_clients

ConfigOrFile = str | Path | Mapping[str, object]
# The keys that decide what is trained. A deployment drops all others, and so a fixed private seed.
TRAINING_KEYS = (
    *("model", "head", "offline", "device", "task", "language", "labels", "label_map", "clients", "split"),
    *("rounds", "batch_size", "max_length", "long_text", "dropout", "upload", "server", "training", "seed"),
    "defenses",
)
NO_AUDIT: dict[str, object] = {"attacks": [], "capture": {"rounds": []}, "gradient_canaries": False}
_NO_PATH = "(the node's own file)"


@dataclass(frozen=True)
class Deployment:
    config: Config
    # What each client's replies weigh under DP, in place of its number of records. By default 1.
    weights: dict[str, int]
    # Of the keys as they were written, so that it is the same wherever the file lies.
    digest: str

    @classmethod
    def load(cls, source: ConfigOrFile, client: str = "node") -> "Deployment":
        """Clients need no `path`. Without `clients`, there is one, named `client`."""
        file = Path(source).expanduser().absolute() if isinstance(source, str | Path) else None
        written = read_settings(file) if file else dict(source)  # type: ignore[arg-type]
        # Unknown keys stay, for validation to name them.
        kept = {
            key: written[key] for key in written if key in TRAINING_KEYS or key not in Config.model_fields
        }
        digest = hashlib.sha256(json.dumps(kept, sort_keys=True, default=str).encode()).hexdigest()
        clients, weights = kept.get("clients", {client: None}), {}
        if isinstance(clients, dict):
            clients = {name: _with_path(entry) for name, entry in clients.items()}
            weights = {name: entry.pop("weight", 1) for name, entry in clients.items()}
        settings = anchored({**kept, **NO_AUDIT, "clients": clients}, file.parent if file else Path.cwd())
        return cls(load_config(settings), validate(_Weights, weights, "The clients' weight").root, digest)

    @property
    def is_private(self) -> bool:
        return is_private(self.config)

    def model(self) -> AgreedModel:
        checkpoint = read_checkpoint(self.config.model)
        if (labels := fixed_labels(self.config, checkpoint)) is None:
            raise InputError("No node sees all the data, so the config must list the `labels`.")
        return plan_model(self.config, checkpoint, labels)

    def read(
        self, client: str, data: str | Path | Sequence[Record], labels: Sequence[str]
    ) -> tuple[ClientData, list[str]]:
        """The client's records, and warnings. A file is read and split as in a run. Records all train."""
        config = self.config
        if not isinstance(data, str | Path):
            if not data:
                raise InputError("`data` holds no records.")
            if any(persons := [record.person for record in data]) and not all(persons):
                raise InputError("Some records in `data` have a `person`, and others have none.")
            train = with_ids(data, persons=persons if all(persons) else ())
            return ClientData(client, client, Splits(train, [], []), synthetic=False), []
        entry = without_canaries(config.clients[client]).model_copy(
            update={"path": str(data), "partition": None}
        )
        found = read_clients(config, {client: entry.relative_to(Path.cwd())}, labels)
        return found.clients[0], found.warnings


class _Weights(RootModel[dict[str, Count]]):
    pass


def _with_path(entry: object) -> dict[str, Any]:
    return {"path": _NO_PATH, **entry} if isinstance(entry, dict) else {"path": entry or _NO_PATH}


def is_private(config: Config) -> bool:
    """Whether any client keeps a privacy account."""
    return any(reports_epsilon(client_stack(config, name)) for name in config.clients)


def without_canaries(entry: ClientEntry) -> ClientEntry:
    return entry.model_copy(update={"sensitive": entry.sensitive.model_copy(update={"canaries": 0})})


def agreed_model(config: ConfigOrFile) -> AgreedModel:
    """The `AgreedModel` that `client_round` trains under a config, for a server of your own.

    Args:
        config: A YAML file's path, or a mapping. It must settle the labels.
    """
    deployment = Deployment.load(config)
    with hub_access(deployment.config.offline):
        return deployment.model()
