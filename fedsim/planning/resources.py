"""How many Ray actors a machine or a cluster can carry, and what each gets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict, cast

import torch
from pydantic import Field

from fedsim.base.errors import InputError, RunError
from fedsim.base.limits import free_memory, usable_cpus
from fedsim.base.options import Options
from fedsim.base.tensors import choose_device
from fedsim.config.schema import Config

# An actor holds its libraries, and the model with its gradient, messages and activations.
_ACTOR_BASE_BYTES = 1 << 30
_MODEL_COPIES_PER_ACTOR = 8
MIN_OBJECT_STORE_BYTES = 128 << 20


class ClientResources(Options):
    num_cpus: float | None = Field(None, gt=0)
    num_gpus: float | None = Field(None, ge=0)


class InitArgs(Options):
    """The arguments of `ray.init` that cannot take a run off this machine."""

    num_cpus: int | None = Field(None, ge=1)
    num_gpus: int | None = Field(None, ge=0)
    object_store_memory: int | None = Field(None, ge=MIN_OBJECT_STORE_BYTES)
    log_to_driver: bool | None = None
    logging_level: int | str | None = None


class BackendConfig(Options):
    """Flower's `--backend-config`."""

    client_resources: ClientResources = ClientResources()
    init_args: InitArgs = InitArgs()


class RayArguments(TypedDict):
    """`InitArgs`, as `ray.init` is given them."""

    num_cpus: NotRequired[int]
    num_gpus: NotRequired[int]
    object_store_memory: NotRequired[int]
    log_to_driver: NotRequired[bool]
    logging_level: NotRequired[int | str]


class Backend(TypedDict):
    client_resources: dict[str, float]
    init_args: RayArguments
    # The size that would hold every message in flight. Ray may allow less.
    object_store_wanted: int


@dataclass(frozen=True)
class Machine:
    cpus: int
    # Free bytes.
    memory: int
    gpus: int = 0
    # Free bytes on the fullest GPU.
    gpu_memory: int = 0

    @classmethod
    def this_one(cls, use_cuda: bool) -> "Machine":
        gpus = torch.cuda.device_count() if use_cuda else 0
        if gpus:
            # What this process has cached would otherwise be lost to the workers.
            torch.cuda.empty_cache()
        free = [torch.cuda.mem_get_info(index)[0] for index in range(gpus)]
        return cls(usable_cpus(), free_memory(), gpus, min(free, default=0))


def gpu_share(workers: int, gpus: int) -> float:
    """A worker cannot span GPUs, so its share is a whole fraction of one, rounded down to Ray's precision."""
    return 10_000 // math.ceil(workers / gpus) / 10_000 if gpus else 0.0


def share_machine(
    asked: BackendConfig, machine: Machine, clients: int, model_bytes: int, unsent_bytes: int = 0
) -> Backend:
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
    resources = asked.client_resources
    actor_cpus = resources.num_cpus or cpus // actors
    actor_gpus = gpu_share(actors, gpus) if resources.num_gpus is None else resources.num_gpus
    if actor_cpus > cpus or actor_gpus > gpus:
        raise InputError(
            f"--backend-config asks for {actor_cpus:g} CPUs and {actor_gpus:g} GPUs a client, "
            f"but the run has {cpus} and {gpus}. Lower client_resources."
        )
    # Flower fills all the CPUs that Ray has with actors.
    actors = min(clients, int(cpus / actor_cpus)) if resources.num_cpus else actors
    init_args = {
        **asked.init_args.model_dump(exclude_none=True),
        "num_cpus": math.ceil(actors * actor_cpus),
        "num_gpus": gpus,
    }
    return Backend(
        client_resources={"num_cpus": actor_cpus, "num_gpus": actor_gpus},
        init_args=cast(RayArguments, init_args),
        object_store_wanted=MIN_OBJECT_STORE_BYTES + 3 * actors * model_bytes,
    )


def backend_for(
    config: Config, asked: BackendConfig, clients: int, model_bytes: int, unsent_bytes: int
) -> Backend:
    if config.ray.address:
        # The rest follows from the cluster, once it has been joined.
        no_gpus = {"num_gpus": 0.0} if config.device == "cpu" else {}
        resources = {**no_gpus, **asked.client_resources.model_dump(exclude_none=True)}
        return Backend(client_resources=resources, init_args={}, object_store_wanted=0)
    machine = Machine.this_one(choose_device(config.device).type == "cuda")
    if machine.gpus:
        # Actors take turns on a GPU. SuperNodes all train at once.
        sharing = math.ceil(clients / machine.gpus) if config.runtime == "processes" else 1
        _check_gpu_fit(machine, sharing, 2 * model_bytes + unsent_bytes)
    return share_machine(asked, machine, clients, model_bytes, unsent_bytes)


def _check_gpu_fit(machine: Machine, sharing: int, client_bytes: int) -> None:
    """`client_bytes` is the least that training takes: the weights, one gradient and the activations."""
    if sharing * client_bytes > machine.gpu_memory:
        at_once = f" for {sharing} clients at once" if sharing > 1 else ""
        fewer = "server.clients_per_round, " if sharing > 1 else ""
        raise InputError(
            f"Training needs at least {sharing * client_bytes / 1e9:.1f} GB on a GPU{at_once}, and one has "
            f"{machine.gpu_memory / 1e9:.1f} GB free. Lower {fewer}batch_size or max_length, choose GPUs "
            "with CUDA_VISIBLE_DEVICES, or set device=cpu."
        )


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
    largest = max(share for share in shares if workers(share) >= min(wanted, workers(1)))
    return {"num_cpus": float(largest), "num_gpus": float(bool(with_gpus))}
