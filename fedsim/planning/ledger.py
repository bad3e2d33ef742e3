"""Where a client keeps its account, and the seed that keeps a run's draws apart from all others on it."""

import secrets
from pathlib import Path

from fedsim.base.seeds import derive_seed, private_seed
from fedsim.config.schema import Config
from fedsim.defense.base import Client
from fedsim.store.folder import RunFolder


def memory_file(config: Config, folder: RunFolder, client: str) -> Path:
    return (
        Path(config.privacy_ledger) if config.privacy_ledger else folder.client_memories
    ) / f"{client}.json"


def claim_seed(config: Config, memory: Path) -> int:
    """Runs on one ledger are accounted as independent, so each takes a number there before it starts."""
    if config.private_seed == "random":
        return secrets.randbits(256)
    if not config.privacy_ledger:
        return config.private_seed
    client = Client("", 0, memory_file=memory)
    with client.exclusively():
        earlier = client.recall("_runs") or int(client.account() is not None)
        client.remember("_runs", earlier + 1)
    return derive_seed(private_seed(config.private_seed), "run", earlier) if earlier else config.private_seed
