"""The bases of strategies and grids that add one thing to any other."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedsim.flower.arrays import to_array, view

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


class Wrapper(Strategy):
    """Hands every call to `inner`."""

    def __init__(self, inner: Strategy) -> None:
        self.inner = inner

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.inner.configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        return self.inner.aggregate_train(server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.inner.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return self.inner.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.inner.summary()


class FixedModel(Wrapper):
    """Collects replies and never changes the model."""

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        return None, None


class SinglePrecision(Wrapper):
    """Flower's FedAdam returns float64, which would double every download."""

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        arrays, metrics = super().aggregate_train(server_round, replies)
        if arrays is None:
            return None, metrics
        return ArrayRecord({name: to_array(view(arrays.pop(name)).float()) for name in list(arrays)}), metrics


class GridWrapper(Grid):
    """Hands every call to `inner`. Subclasses say how an exchange goes."""

    def __init__(self, inner: Grid) -> None:
        self.inner = inner

    @property
    def run(self) -> Any:
        return self.inner.run

    def set_run(self, run: Any) -> None:
        self.inner.set_run(run)

    def create_message(self, *arguments: Any, **options: Any) -> Message:
        return self.inner.create_message(*arguments, **options)

    def get_node_ids(self) -> Iterable[int]:
        return self.inner.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.inner.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.inner.pull_messages(message_ids)
