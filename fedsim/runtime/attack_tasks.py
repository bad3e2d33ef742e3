"""Attacks as Ray tasks, in a child process. Each task takes one group of captures."""

from pathlib import Path
from typing import Any

from fedsim.base.errors import InputError, RunError
from fedsim.base.progress import untracked
from fedsim.planning.resources import MIN_OBJECT_STORE_BYTES, RayArguments, gpu_share, share_cluster
from fedsim.runtime.child import Parent
from fedsim.runtime.ray_session import join_ray, require_shared, start_ray


def serve(
    parent: Parent,
    scratch: Path,
    workers: int,
    cpus: int,
    gpus: int,
    address: str | None,
    offline: bool,
    cpu_only: bool,
) -> None:
    import ray

    cluster = []
    if address:
        cluster = join_ray(address, offline)
        nodes = [{**node["Resources"], **({"GPU": 0} if cpu_only else {})} for node in cluster]
        share = share_cluster(nodes, workers)
    else:
        cores = max(1, cpus // workers)
        share = {"num_cpus": cores, "num_gpus": gpu_share(workers, gpus)}
        whole = RayArguments(num_cpus=cores * workers, num_gpus=gpus)
        start_ray(whole, scratch, MIN_OBJECT_STORE_BYTES, parent.python, cores)
    # A worker that dies is not tried again: the cause is mostly memory, which a second try would lack too.
    # One that is used again would keep its first GPU and its cached memory.
    options: Any = {**share, "max_retries": 0, "max_calls": 1 if share["num_gpus"] else 0}
    task: Any = ray.remote(**options)(_attack)

    def run_all(orders: list[dict[str, Any]]) -> None:
        if cluster:
            require_shared(Path(orders[0]["folder"]), cluster)
        queued, running = list(enumerate(orders)), dict[Any, int]()
        while queued or running:
            while queued and len(running) < workers:
                index, order = queued.pop(0)
                running[task.remote(**order)] = index
            (done,), _ = ray.wait(list(running))
            try:
                parent.report([running.pop(done), ray.get(done)])
            except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
                raise RunError(
                    "An attack's Ray worker died, perhaps for lack of memory. Lower ray.attack_workers."
                ) from error
            except InputError as error:
                raise RunError(str(getattr(error, "cause", error))) from error

    parent.serve(run_all)


def _attack(
    folder: str,
    entry: dict[str, Any],
    observer: str,
    stems: list[str],
    seconds: float | None,
    load_code: bool,
    device: str,
    **rest: Any,
) -> list[Any]:
    from fedsim.attack.loading import load_attack
    from fedsim.attack.observation import CaptureFolder
    from fedsim.attack.observers import BY_LABEL
    from fedsim.attack.pipeline import AttackRun
    from fedsim.base.tensors import choose_device
    from fedsim.config.schema import PluginEntry
    from fedsim.store.folder import RunFolder

    run, attack = RunFolder(Path(folder)), load_attack(PluginEntry(**entry))
    work = AttackRun(
        entry["name"],
        attack,
        run,
        CaptureFolder(run.captures, load_code, BY_LABEL[observer]),
        device=choose_device(device),
        **rest,
    )
    return [each.model_dump(mode="json") for each in work.attempt(stems, untracked, seconds)]
