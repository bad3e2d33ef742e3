"""FedSGD (McMahan et al., 2017) with a server optimiser."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedsim.base.files import open_tensors
from fedsim.base.tensors import Tensors
from fedsim.config.schema import DEFAULT_SERVER_LR, OptimizerName
from fedsim.flower.arrays import only_arrays, to_array, view
from fedsim.training.local import make_optimizer
from strategies.wrapper import Aggregate

# What torch's Adam keeps for a tensor.
_KINDS = "step", "exp_avg", "exp_avg_sq"


class FedSGD(FedAvg):
    """Clients send gradients. The server steps along their mean, weighted by nominal batch size.

    It empties the replies as it goes, so that the new weights and the optimiser's state get their memory.
    """

    def __init__(
        self, optimizer: OptimizerName = "adam", lr: float = DEFAULT_SERVER_LR, **sampling: Any
    ) -> None:
        super().__init__(**sampling)
        self.optimizer, self.lr = optimizer, lr
        self._sent = ArrayRecord()
        # One optimiser a tensor, each holding its weights only while it steps: that saves two model copies.
        self._optimizers: dict[str, torch.optim.Optimizer] = {}
        self._stored: Path | None = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = arrays
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        valid, _ = self._check_and_log_replies(replies, is_train=True)
        if not valid:
            return None, None
        metrics = [next(iter(reply.content.metric_records.values())) for reply in valid]
        sizes = [cast(float, record[self.weighted_by_key]) for record in metrics]
        gradients = [only_arrays(reply)[1] for reply in valid]
        stepped = ArrayRecord()
        for name, array in self._sent.items():
            weights = view(array).clone(memory_format=torch.contiguous_format)
            mean = torch.zeros_like(weights)
            for gradient, size in zip(gradients, sizes, strict=True):
                mean.add_(view(gradient[name]), alpha=size / sum(sizes))
            for gradient in gradients:
                # Under secure aggregation, all replies share one record.
                gradient.pop(name, None)
            self._step(name, weights, mean)
            stepped[name] = to_array(weights)
        return stepped, self.train_metrics_aggr_fn([reply.content for reply in valid], self.weighted_by_key)

    def moments(self) -> Tensors:
        """The optimiser's state, under `<kind>/<tensor>`."""
        return {
            f"{kind}/{name}": value
            for name in self._sent
            for state in self._optimizer(name)[0].state.values()
            for kind, value in state.items()
        }

    def rely_on(self, stored: Path) -> None:
        """Take the optimiser's state from this file of `moments`, but only once the next step needs it."""
        self._stored, self._optimizers = stored, {}

    def _optimizer(self, name: str) -> tuple[torch.optim.Optimizer, torch.Tensor]:
        if name not in self._optimizers:
            slot = torch.empty(0)
            self._optimizers[name] = make_optimizer(self.optimizer, [slot], self.lr)
            self._optimizers[name].state[slot] = self._stored_moments(name)
        return self._optimizers[name], self._optimizers[name].param_groups[0]["params"][0]

    def _stored_moments(self, name: str) -> Tensors:
        if not self._stored or self.optimizer == "sgd":
            return {}
        # Opened for each tensor, since what has been read stays in memory until the file is closed.
        with open_tensors(self._stored) as stored:
            keys = set(stored.keys())
            return {
                kind: stored.get_tensor(f"{kind}/{name}").clone()
                for kind in _KINDS
                if f"{kind}/{name}" in keys
            }

    def _step(self, name: str, weights: torch.Tensor, gradient: torch.Tensor) -> None:
        optimizer, slot = self._optimizer(name)
        slot.data = weights
        slot.grad = gradient
        optimizer.step()
        slot.grad = None
        slot.data = torch.empty(0)
