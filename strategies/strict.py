"""Rounds that either have every reply or fail."""

from collections.abc import Callable, Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedsim.errors import RunError
from fedsim.flower.header import Header
from strategies.wrapper import Aggregate, Wrapper


def require_all(replies: Iterable[Message], expected: int, stage: str) -> list[Message]:
    """Flower carries on past errors and time-outs, which would pass for a smaller federation."""
    replies = list(replies)
    if reasons := sorted({reply.error.reason or "no reason given" for reply in replies if reply.has_error()}):
        raise RunError("\n".join([f"{stage} failed.", *reasons]))
    if len(replies) != expected:
        raise RunError(f"{stage} failed: only {len(replies)} of {expected} clients replied in time.")
    return replies


class Strict(Wrapper):
    """Also sorts replies by client, since the order of a float sum changes its last bits."""

    def __init__(self, inner: Strategy, on_round: Callable[[int, list[Header]], None] | None = None) -> None:
        super().__init__(inner)
        self.on_round = on_round
        self._asked = 0

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._asked = len(messages)
        return messages

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        stage = f"Round {server_round}"
        replies = sorted(
            require_all(replies, self._asked, stage), key=lambda reply: Header.read(reply).client
        )
        headers = [Header.read(reply) for reply in replies]
        aggregate = super().aggregate_train(server_round, replies)
        if self.on_round:
            self.on_round(server_round, headers)
        return aggregate
