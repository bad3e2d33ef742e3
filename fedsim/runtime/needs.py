"""What a run takes of disk and memory, estimated before it starts."""

import shutil
from pathlib import Path

import psutil

from fedsim.config.schema import Config
from fedsim.errors import InputError
from fedsim.runtime.resources import BackendConfig, backend_for, memory_limit
from fedsim.store.plans import ServerPlan, Stored

_GB = 1e9
_LIBRARIES, _RAY, _FLOWER_DAEMONS = 0.6 * _GB, 0.4 * _GB, 0.2 * _GB
_OPTIMISER_COPIES = {"fedavg": 0, "fedprox": 0, "fedadam": 3, "fedyogi": 3, "fedadagrad": 3}


class Footprint(Stored):
    """In bytes."""

    trained: int
    frozen: int
    # Of the largest client's typical batch.
    activations: int

    @property
    def model(self) -> int:
        return self.trained + self.frozen


def disk_needed(plan: ServerPlan, size: Footprint, rounds_done: int = 0) -> float:
    captured = sum(number > rounds_done for number in set(plan.capture_rounds))
    replies = 1 if plan.masking else plan.clients_per_round
    # A round's state is written before the one before it goes.
    states = 0 if plan.server.lr == 0 else 1 + (plan.rounds > 1) - (rounds_done > 0)
    copies = captured * (1 + replies) + states * (1 + _optimiser_copies(plan)) + bool(states)
    return copies * size.trained + (size.frozen if captured else 0)


def memory_needed(plan: ServerPlan, size: Footprint, config: Config, asked: BackendConfig) -> float:
    """On this machine. The factors are fitted to the runs in docs/performance.md."""
    clients, update = plan.clients_per_round, size.trained
    # Masked updates are 64-bit, and Flower holds several stages of each.
    wire, masking = (2 * update, 10 * update) if plan.masking else (update, 0)
    server = 2 * _LIBRARIES + (2 + _optimiser_copies(plan)) * update + clients * wire + masking
    client = _LIBRARIES + size.model + size.activations + 3 * update + masking
    if config.runtime == "processes":
        return server + clients * (client + 2 * wire) + (len(plan.clients) + 1) * _FLOWER_DAEMONS
    if config.ray.address:
        return server
    backend = backend_for(config, asked, clients, update)
    actors = backend["init_args"]["num_cpus"] // backend["client_resources"]["num_cpus"]
    return server + _RAY + actors * (client + 3 * wire)


def check_fit(
    plan: ServerPlan, size: Footprint, config: Config, asked: BackendConfig, out: Path, rounds_done: int = 0
) -> str:
    """Refuses a run that cannot fit, and otherwise returns a line on what it needs."""
    disk, memory = disk_needed(plan, size, rounds_done), memory_needed(plan, size, config, asked)
    place = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    fewer = "server.clients_per_round, or train fewer tensors with the defense lora"
    if disk > (free := shutil.disk_usage(place).free):
        raise InputError(
            f"The run needs about {amount(disk)} of disk, and {place} has {amount(free)} free. Choose another "
            f"--out, or lower capture.rounds or {fewer}."
        )
    if memory > (limit := memory_limit()):
        raise InputError(
            f"The run needs about {amount(memory)} of memory, and this machine has {amount(limit)}. Lower "
            f"batch_size, max_length or {fewer}."
        )
    available = psutil.virtual_memory().available
    tight = f", of which only {amount(available)} is free now" if memory > available else ""
    return f"Training needs about {amount(disk)} of disk and {amount(memory)} of memory{tight}."


def amount(size: float) -> str:
    return f"{size / _GB:,.1f} GB" if size >= _GB else f"{size / 1e6:.0f} MB"


def _optimiser_copies(plan: ServerPlan) -> int:
    return _OPTIMISER_COPIES.get(plan.server.strategy, 0 if plan.server.optimizer == "sgd" else 2)
