"""Training a prepared run folder on the runtime that its config asks for."""

from collections.abc import Callable
from typing import Self

import torch

from fedsim.base.limits import usable_cpus
from fedsim.base.tensors import choose_device
from fedsim.config.schema import Config
from fedsim.planning.launch import Launch
from fedsim.planning.needs import Footprint
from fedsim.planning.resources import backend_for
from fedsim.runtime import fork_server
from fedsim.runtime.child import Child
from fedsim.runtime.environment import RUN_FOLDER, child_environment
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress, ServerPlan

# With a model of up to this size, starting Ray takes longer than most runs, and keeping it costs little.
_SMALL_MODEL_BYTES = 100 << 20
_SPARE_NODES = 8


class Runtime:
    """Its processes are gone when `train` returns, so that attacks have their memory.

    With `keep_warm`, the fork server stays until the `with` block ends, and so does a small model's Ray.
    """

    def __init__(self, launch: Launch | None = None, keep_warm: bool = False) -> None:
        self.launch, self.keep_warm = launch or Launch(), keep_warm
        self._child: Child | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close()
        fork_server.stop()

    def train(self, folder: RunFolder, config: Config, watch: Callable[[Progress], None]) -> None:
        plan, footprint = ServerPlan.load(folder.server_plan), Footprint.load(folder.footprint)
        stays = self.keep_warm and config.runtime == "simulation" and footprint.model <= _SMALL_MODEL_BYTES
        try:
            fork_server.start()
            child = self._child_for(folder, config, plan, footprint, stays)
            list(child.ask(str(folder.path), lambda: watch(Progress.of(folder))))
        except BaseException:
            stays = False
            raise
        finally:
            if not stays:
                self._close()
            if not self.keep_warm:
                fork_server.stop()

    def _child_for(
        self, folder: RunFolder, config: Config, plan: ServerPlan, footprint: Footprint, stays: bool
    ) -> Child:
        launch, at_once = self.launch, plan.clients_per_round
        order: dict[str, object] = {"app": launch.app, "verbose": launch.verbose}
        environment = child_environment(config.ray.address)
        if config.runtime == "processes":
            order["threads"] = max(1, usable_cpus() // at_once)
            order["gpus"] = torch.cuda.device_count() if choose_device(config.device).type == "cuda" else 0
        else:
            # Settings that many runs share, so that they can share a Ray.
            at_once = max(at_once, _SPARE_NODES) if stays else at_once
            sizes = (
                (_SMALL_MODEL_BYTES, _SMALL_MODEL_BYTES) if stays else (footprint.trained, footprint.unsent)
            )
            order |= {
                "nodes": max(len(plan.clients), at_once),
                "at_once": at_once,
                "backend": backend_for(config, launch.backend, at_once, *sizes),
                "address": config.ray.address,
                "offline": config.offline,
            }
            environment[RUN_FOLDER] = str(folder.path)
        if self._child is None or self._child.order != order:
            self._close()
            self._child = Child(f"fedsim.runtime.{config.runtime}", order, environment, launch.verbose)
        return self._child

    def _close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None
