"""Exchanges that either have enough replies or fail, and that say who is missing."""

import time
from collections.abc import Iterable, Mapping

from flwr.app import Message
from flwr.serverapp import Grid

from fedsim.base.errors import RunError
from strategies.wrapper import GridWrapper

_CLIENTS_NAMED = 5
_GONE = "its node is no longer connected."
_DEATHS = {
    "ActorDiedError": "the Ray actor that ran it died, perhaps for lack of memory.",
    "OutOfMemoryError": "it ran out of memory. Lower batch_size, max_length or server.clients_per_round.",
}


class StrictGrid(GridWrapper):
    """Shows only the nodes that `names` has, and insists on replies from all of them, or from `fewest`.

    Flower carries on past errors and time-outs, which would pass for a smaller federation. `patience` is
    the longest wait for the next reply, so it need not grow with clients that take turns.
    """

    def __init__(
        self, inner: Grid, names: Mapping[int, str], stage: str, patience: float, fewest: int | None = None
    ) -> None:
        super().__init__(inner)
        self.names, self.stage, self.patience, self.fewest = names, stage, patience, fewest or len(names)
        # Why each node that has dropped out did so.
        self.dropped: dict[int, str] = {}

    def get_node_ids(self) -> list[int]:
        return list(self.names)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Sorted by client, since the order of a float sum changes its last bits."""
        waiting, replies, last = self._push(list(messages)), {}, time.monotonic()
        del messages
        while waiting and (waited := time.monotonic() - last) < self.patience:
            for reply in self.pull_messages(list(waiting)):
                replies[waiting.pop(reply.metadata.reply_to_message_id)] = reply
                last = time.monotonic()
            time.sleep(min(0.2, 0.01 + waited / 100) if waiting else 0)
        late = f"no reply came for {self.patience:g} s. If clients are only slow, raise server.timeout."
        self.dropped |= dict.fromkeys(waiting.values(), late)
        self.dropped |= {node: _reason(reply) for node, reply in replies.items() if reply.has_error()}
        if (left := len(self.names) - len(self.dropped)) < self.fewest:
            short = f" Only {left} of the {self.fewest} clients of server.min_clients are left."
            raise self.failure(short * (self.fewest < len(self.names)))
        return [replies[node] for node in sorted(replies.keys() - self.dropped, key=self.names.__getitem__)]

    def failure(self, cause: str) -> RunError:
        return RunError("\n".join([f"{self.stage} failed.{cause}", *self._by_reason()]))

    def _push(self, messages: list[Message]) -> dict[str, int]:
        """The node that each message went to."""
        gone = {message.metadata.dst_node_id for message in messages} - set(self.inner.get_node_ids())
        self.dropped |= dict.fromkeys(gone, _GONE)
        messages = [message for message in messages if message.metadata.dst_node_id not in gone]
        nodes, sent = (
            [message.metadata.dst_node_id for message in messages],
            list(self.push_messages(messages)),
        )
        if len(sent) != len(nodes):
            raise RunError(f"{self.stage} failed: Flower could not send to every client.")
        self.dropped |= {node: _GONE for name, node in zip(sent, nodes, strict=True) if not name}
        return {name: node for name, node in zip(sent, nodes, strict=True) if name}

    def _by_reason(self) -> Iterable[str]:
        for reason in sorted(set(self.dropped.values())):
            names = sorted(repr(self.names[node]) for node, cause in self.dropped.items() if cause == reason)
            more = f" and {len(names) - _CLIENTS_NAMED} more" if len(names) > _CLIENTS_NAMED else ""
            who = f"Client{'s' if len(names) > 1 else ''} {', '.join(names[:_CLIENTS_NAMED])}{more}"
            yield f"{who} sent nothing, because {reason}"


def _reason(reply: Message) -> str:
    given = reply.error.reason or "of an error that it did not name."
    return next((plain for kind, plain in _DEATHS.items() if kind in given), given)
