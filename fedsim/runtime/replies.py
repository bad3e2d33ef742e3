"""Counting the clients' failures, which Flower's strategies log and then ignore."""

from collections import Counter
from collections.abc import Iterable

from flwr.app import Message
from flwr.serverapp import Grid

from fedsim.base.errors import RunError


class CountingGrid:
    """A Grid that passes everything on, and counts the messages that went wrong."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        # Legacy strategies send from several threads, and appending to a list is atomic.
        self._sent: list[str] = []
        self._outcomes: list[tuple[str, str | None]] = []

    def __getattr__(self, name: str) -> object:
        return getattr(self._grid, name)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        self._sent += [message.metadata.message_type for message in messages]
        return self._grid.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._count(self._grid.pull_messages(message_ids))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        types = [message.metadata.message_type for message in messages]
        self._sent += types
        replies = self._count(self._grid.send_and_receive(messages, timeout=timeout))
        missing = Counter(types) - Counter(reply.metadata.message_type for reply in replies)
        self._outcomes += [(message_type, "got no reply") for message_type in missing.elements()]
        return replies

    def raise_for_failures(self) -> None:
        """An app that pulls replies itself may leave some behind on purpose, but not all of one type."""
        sent, awaited = Counter(self._sent), {message_type for message_type, _ in self._outcomes}
        failures = Counter(outcome for outcome in self._outcomes if outcome[1])
        failures.update((kind, "got no reply") for kind in self._sent if kind not in awaited)
        if failures:
            counts = (
                f"{count} of {sent[kind]} '{kind}' messages {why}" for (kind, why), count in failures.items()
            )
            raise RunError(f"The app finished, but {' and '.join(counts)}. See Flower's log above.")

    def _count(self, replies: Iterable[Message]) -> list[Message]:
        replies = list(replies)
        self._outcomes += [(reply.metadata.message_type, _failure(reply)) for reply in replies]
        return replies


def _failure(reply: Message) -> str | None:
    """The client's own message is left out, since it may quote a record."""
    if reply.has_error():
        return "failed on the client"
    # A legacy client reports a missing `fit` in its status. Its other methods are optional.
    status = reply.content.config_records.get("fitres.status")
    return "went to a client that could not fit" if status and status["code"] else None
