"""How many Ray actors a machine or a cluster can carry, and what each gets."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from pydantic import Field

from fedsim.base.errors import InputError, RunError
from fedsim.base.options import Options
from fedsim.base.tensors import choose_device
from fedsim.config.schema import Config

# An actor holds its libraries, and the model with its gradient, messages and activations.
_ACTOR_BASE_BYTES = 1 << 30
_MODEL_COPIES_PER_ACTOR = 8
_MIN_OBJECT_STORE_BYTES = 128 << 20


class ClientResources(Options):
    num_cpus: float | None = Field(None, gt=0)
    num_gpus: float | None = Field(None, ge=0)


class InitArgs(Options):
    """The arguments of `ray.init` that cannot take a run off this machine."""

    num_cpus: int | None = Field(None, ge=1)
    num_gpus: int | None = Field(None, ge=0)
    object_store_memory: int | None = Field(None, ge=_MIN_OBJECT_STORE_BYTES)
    log_to_driver: bool | None = None
    logging_level: int | str | None = None


class BackendConfig(Options):
    """Flower's `--backend-config`."""

    client_resources: ClientResources = ClientResources()
    init_args: InitArgs = InitArgs()


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory: int
    gpus: int = 0
    gpu_memory: int = 0

    @classmethod
    def this_one(cls, use_cuda: bool) -> "Machine":
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        gpus = torch.cuda.device_count() if use_cuda else 0
        sizes = [torch.cuda.get_device_properties(index).total_memory for index in range(gpus)]
        return cls(cpus, psutil.virtual_memory().available, gpus, min(sizes, default=0))


def share_machine(
    asked: BackendConfig, machine: Machine, clients: int, model_bytes: int, unsent_bytes: int = 0
) -> dict[str, Any]:
    """Flower's backend config: no more actors than there are clients, or than memory holds.

    `model_bytes` are trained and sent. `unsent_bytes` are the frozen tensors and a batch's activations.
    """
    cpus = asked.init_args.num_cpus or machine.cpus
    gpus = machine.gpus if asked.init_args.num_gpus is None else asked.init_args.num_gpus
    actor_bytes = _ACTOR_BASE_BYTES + _MODEL_COPIES_PER_ACTOR * model_bytes + unsent_bytes
    # Half of the memory is left to the server, which holds every reply of a round.
    limits = [clients, machine.memory // 2 // actor_bytes, cpus if gpus else cpus // 2]
    if gpus:
        limits.append(gpus * max(1, machine.gpu_memory // (2 * actor_bytes)))
    actors = max(1, min(limits))
    own = asked.client_resources
    actor_cpus = own.num_cpus or cpus // actors
    # An actor cannot span GPUs, so its share is a whole fraction of one, rounded down as Ray needs.
    actor_gpus = math.floor(1e4 / math.ceil(actors / gpus)) / 1e4 if gpus else 0.0
    actor_gpus = actor_gpus if own.num_gpus is None else own.num_gpus
    if actor_cpus > cpus or actor_gpus > gpus:
        raise InputError(
            f"--backend-config asks for {actor_cpus:g} CPUs and {actor_gpus:g} GPUs a client, "
            f"but the run has {cpus} and {gpus}. Lower client_resources."
        )
    # Flower fills all the CPUs that Ray has with actors.
    actors = min(clients, int(cpus / actor_cpus)) if own.num_cpus else actors
    init_args = {
        "object_store_memory": _MIN_OBJECT_STORE_BYTES + 3 * actors * model_bytes,
        **asked.init_args.model_dump(exclude_none=True),
        "num_cpus": math.ceil(actors * actor_cpus),
        "num_gpus": gpus,
    }
    return {"client_resources": {"num_cpus": actor_cpus, "num_gpus": actor_gpus}, "init_args": init_args}


def backend_for(
    config: Config, asked: BackendConfig, clients: int, model_bytes: int, unsent_bytes: int
) -> dict[str, Any]:
    if config.ray.address:
        # The rest follows from the cluster, once it has been joined.
        no_gpus = {"num_gpus": 0.0} if config.device == "cpu" else {}
        return {"client_resources": {**no_gpus, **asked.client_resources.model_dump(exclude_none=True)}}
    machine = Machine.this_one(choose_device(config.device).type == "cuda")
    return share_machine(asked, machine, clients, model_bytes, unsent_bytes)


def share_cluster(nodes: Sequence[Mapping[str, float]], wanted: int) -> dict[str, float]:
    """The largest share of a node with which `wanted` workers run at once, or as many as fit."""
    with_gpus = [node for node in nodes if node.get("GPU") and node.get("CPU")]
    room = [
        (int(node["CPU"]), int(node["GPU"] if with_gpus else node["CPU"]))
        for node in with_gpus or nodes
        if node.get("CPU")
    ]
    if not room:
        raise RunError("The Ray cluster has no node with a CPU to work on.")

    def workers(share: int) -> int:
        return sum(min(cpus // share, most) for cpus, most in room)

    shares = range(1, max(cpus for cpus, _ in room) + 1)
    share = max(each for each in shares if workers(each) >= min(wanted, workers(1)))
    return {"num_cpus": float(share), "num_gpus": float(bool(with_gpus))}


def memory_limit() -> int:
    """The machine's memory, or its container's where that is less."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)
