"""Exchanges that either have every reply or fail."""

import time
from collections.abc import Iterable, Mapping

from flwr.app import Message
from flwr.serverapp import Grid

from fedsim.base.errors import RunError
from strategies.wrapper import GridWrapper

_CLIENTS_NAMED = 5
_DEATHS = {
    "ActorDiedError": "the Ray actor that ran it died, perhaps for lack of memory.",
    "OutOfMemoryError": "it ran out of memory. Lower batch_size, max_length or server.clients_per_round.",
}


class StrictGrid(GridWrapper):
    """Shows only the nodes that `names` has, and insists on their replies.

    Flower carries on past errors and time-outs, which would pass for a smaller federation. `patience` is
    the longest wait for the next reply, so it need not grow with clients that take turns.
    """

    def __init__(self, inner: Grid, names: Mapping[int, str], stage: str, patience: float) -> None:
        super().__init__(inner)
        self.names, self.stage, self.patience = names, stage, patience

    def get_node_ids(self) -> list[int]:
        return list(self.names)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Sorted by client, since the order of a float sum changes its last bits."""
        messages = list(messages)
        nodes = [message.metadata.dst_node_id for message in messages]
        sent = [each for each in self.push_messages(messages) if each]
        del messages
        if len(sent) != len(nodes):
            raise RunError(f"{self.stage} failed: Flower could not send to every client.")
        waiting, replies, last = dict(zip(sent, nodes, strict=True)), {}, time.monotonic()
        while waiting and (waited := time.monotonic() - last) < self.patience:
            time.sleep(min(0.5, 0.02 + waited / 50))
            for reply in self.pull_messages(list(waiting)):
                replies[waiting.pop(reply.metadata.reply_to_message_id)] = reply
                last = time.monotonic()
        reasons = {node: _reason(reply) for node, reply in replies.items() if reply.has_error()}
        late = f"no reply came for {self.patience:g} s. If clients are only slow, raise server.timeout."
        if reasons := {**dict.fromkeys(waiting.values(), late), **reasons}:
            raise RunError("\n".join([f"{self.stage} failed.", *self._by_reason(reasons)]))
        return [replies[node] for node in sorted(replies, key=self.names.__getitem__)]

    def _by_reason(self, reasons: Mapping[int, str]) -> Iterable[str]:
        for reason in sorted(set(reasons.values())):
            names = sorted(repr(self.names[node]) for node in reasons if reasons[node] == reason)
            more = f" and {len(names) - _CLIENTS_NAMED} more" if len(names) > _CLIENTS_NAMED else ""
            who = f"Client{'s' * (len(names) > 1)} {', '.join(names[:_CLIENTS_NAMED])}{more}"
            yield f"{who} sent nothing, because {reason}"


def _reason(reply: Message) -> str:
    given = reply.error.reason or "of an error that it did not name."
    return next((plain for kind, plain in _DEATHS.items() if kind in given), given)
