"""FedSGD (McMahan et al., 2017) with a server optimiser."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedsim.base.tensors import Tensors
from fedsim.config.schema import DEFAULT_SERVER_LR, OptimizerName
from fedsim.flower.arrays import only_arrays, to_array, view
from fedsim.training.local import make_optimizer
from strategies.wrapper import Aggregate


class FedSGD(FedAvg):
    """Clients send gradients. The server steps along their mean, weighted by nominal batch size."""

    def __init__(
        self, optimizer: OptimizerName = "adam", lr: float = DEFAULT_SERVER_LR, **sampling: Any
    ) -> None:
        super().__init__(**sampling)
        self.optimizer, self.lr = optimizer, lr
        self._sent = ArrayRecord()
        # One optimiser a tensor, each holding its weights only while it steps: that saves two model copies.
        self._optimizers: dict[str, torch.optim.Optimizer] = {}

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
            weights = view(array).clone()
            mean = torch.zeros_like(weights)
            for gradient, size in zip(gradients, sizes, strict=True):
                mean.add_(view(gradient[name]), alpha=size / sum(sizes))
            self._step(name, weights, mean)
            stepped[name] = to_array(weights)
        return stepped, self.train_metrics_aggr_fn([reply.content for reply in valid], self.weighted_by_key)

    def moments(self) -> Tensors:
        """The optimiser's state, under `<kind>/<tensor>`."""
        return {
            f"{kind}/{name}": value
            for name, optimizer in self._optimizers.items()
            for state in optimizer.state.values()
            for kind, value in state.items()
        }

    def restore(self, moments: Tensors) -> None:
        for key, value in moments.items():
            kind, _, name = key.partition("/")
            optimizer, slot = self._optimizer(name)
            optimizer.state[slot][kind] = value.clone()

    def _optimizer(self, name: str) -> tuple[torch.optim.Optimizer, torch.Tensor]:
        if name not in self._optimizers:
            self._optimizers[name] = make_optimizer(self.optimizer, [torch.empty(0)], self.lr)
        return self._optimizers[name], self._optimizers[name].param_groups[0]["params"][0]

    def _step(self, name: str, weights: torch.Tensor, gradient: torch.Tensor) -> None:
        optimizer, slot = self._optimizer(name)
        slot.data = weights
        slot.grad = gradient
        optimizer.step()
        slot.grad = None
        slot.data = torch.empty(0)
