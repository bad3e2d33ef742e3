"""Starting a Ray that stays on loopback, or joining the user's cluster."""

import os
import secrets
from pathlib import Path
from typing import Any

from fedsim.base.errors import RunError
from fedsim.base.files import write_text
from fedsim.runtime.environment import worker_settings

_PROBE_SECONDS = 120


def start_ray(init_args: dict[str, Any], scratch: Path) -> None:
    import ray

    # Even with usage statistics off, Ray asks cloud metadata addresses what it runs on, unless it finds
    # this file in the home folder.
    home, stand_in = str(Path.home()), scratch / "home"
    stand_in.mkdir()
    (stand_in / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(stand_in)
    try:
        ray.init(
            # Without "local", Ray would join any cluster that it finds.
            address="local",
            include_dashboard=False,
            _temp_dir=str(scratch),
            runtime_env={"env_vars": {"HOME": home, **worker_settings()}},
            **init_args,
        )
    finally:
        os.environ["HOME"] = home


def join_ray(address: str, offline: bool) -> list[dict[str, Any]]:
    """Returns the cluster's live nodes."""
    import ray

    settings = {**worker_settings(), **({"HF_HUB_OFFLINE": "1"} if offline else {})}
    try:
        ray.init(address=address, runtime_env={"env_vars": settings})
    except Exception as error:
        raise RunError(f"Cannot join the Ray cluster at {address}: {error}") from error
    return [node for node in ray.nodes() if node["Alive"]]


def require_shared(folder: Path, nodes: list[dict[str, Any]]) -> None:
    """Plans, truth and captures cross machines through the run folder, so every node must see this one."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    probe, token = folder / "state" / ".probe.partial" / "token", secrets.token_hex(8)
    write_text(probe, token)

    def sees(path: str) -> bool:
        return os.access(path, os.R_OK | os.W_OK) and Path(path).read_text() == token

    try:
        for node in (node for node in nodes if node["Resources"].get("CPU")):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            answer = ray.remote(sees).options(num_cpus=0, scheduling_strategy=there).remote(str(probe))
            if not ray.get(answer, timeout=_PROBE_SECONDS):
                raise RunError(
                    f"The Ray node {node['NodeManagerAddress']} cannot see {folder}. Put --out on a file "
                    "system that every node mounts at the same path, and run Ray as the same user."
                )
    finally:
        probe.unlink()
        probe.parent.rmdir()
