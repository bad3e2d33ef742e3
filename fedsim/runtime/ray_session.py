"""Starting a Ray that stays on loopback, or joining the user's cluster."""

import os
import secrets
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from fedsim.base.errors import RunError
from fedsim.base.files import write_text
from fedsim.base.limits import free_memory
from fedsim.planning.resources import MIN_OBJECT_STORE_BYTES, RayArguments
from fedsim.runtime.environment import worker_settings

_PROBE_SECONDS = 120


class Node(TypedDict):
    """The keys in use of an entry of `ray.nodes()`."""

    NodeID: str
    NodeManagerAddress: str
    Resources: dict[str, float]


def object_store_size(wanted: int) -> int:
    """At most Ray's own default, which respects its limits on macOS and on a container's shared memory.

    Ray keeps on disk what the store cannot hold.
    """
    from ray._private.utils import resolve_object_store_memory

    return max(MIN_OBJECT_STORE_BYTES, min(wanted, int(resolve_object_store_memory(free_memory()))))


def start_ray(
    init_args: RayArguments,
    scratch: Path,
    object_store_wanted: int | None = None,
    python: Sequence[str] = (),
    worker_cpus: float = 1,
) -> None:
    """With `python`, that command starts the workers, each on `worker_cpus`."""
    import ray

    if object_store_wanted:
        init_args = {"object_store_memory": object_store_size(object_store_wanted), **init_args}
    # Even with usage statistics off, Ray asks cloud metadata addresses what it runs on, unless it finds
    # this file in the home folder.
    home, fake_home = str(Path.home()), scratch / "home"
    fake_home.mkdir()
    (fake_home / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {"HOME": home, **worker_settings()}
    if python:
        # Ray would set this only once the worker runs, and a fork has imported torch by then.
        settings["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(max(1, int(worker_cpus))))
    os.environ["HOME"] = str(fake_home)
    try:
        ray.init(
            # Without "local", Ray would join any cluster that it finds.
            address="local",
            include_dashboard=False,
            _temp_dir=str(scratch),
            runtime_env={"env_vars": settings, **({"py_executable": shlex.join(python)} if python else {})},
            **init_args,
        )
    finally:
        os.environ["HOME"] = home


def join_ray(address: str, offline: bool) -> list[Node]:
    """Returns the cluster's live nodes."""
    import ray

    settings = {**worker_settings(), **({"HF_HUB_OFFLINE": "1"} if offline else {})}
    try:
        ray.init(address=address, runtime_env={"env_vars": settings})
    except Exception as error:
        raise RunError(f"Cannot join the Ray cluster at {address}: {error}") from error
    return [node for node in ray.nodes() if node["Alive"]]


def require_shared(folder: Path, nodes: list[Node]) -> None:
    """Plans, truth and captures cross machines through the run folder, so every node must see this one."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    probe, token = folder / "state" / ".probe.partial" / "token", secrets.token_hex(8)
    write_text(probe, token)

    def sees(path: str) -> bool:
        return os.access(path, os.R_OK | os.W_OK) and Path(path).read_text() == token

    try:
        for node in (node for node in nodes if node["Resources"].get("CPU")):
            on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            answer = ray.remote(sees).options(num_cpus=0, scheduling_strategy=on_node).remote(str(probe))
            if not ray.get(answer, timeout=_PROBE_SECONDS):
                raise RunError(
                    f"The Ray node {node['NodeManagerAddress']} cannot see {folder}. Put --out on a file "
                    "system that every node mounts at the same path, and run Ray as the same user."
                )
    finally:
        probe.unlink()
        probe.parent.rmdir()
