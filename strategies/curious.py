"""The honest-but-curious server: it follows the protocol, and keeps what it sees."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedsim.base.tensors import Tensors
from fedsim.flower.arrays import only_arrays, to_record, views
from fedsim.flower.header import Header
from fedsim.store.captures import CaptureWriter, Sender, Sent
from strategies.wrapper import Aggregate, Wrapper


class HonestButCurious(Wrapper):
    """Writes the replies of the chosen rounds to disk, and hands each capture's path to `on_capture`.

    With `tamper`, it changes the weights that it sends in those rounds, is honest no longer, and learns
    nothing from them.
    """

    def __init__(
        self,
        inner: Strategy,
        writer: CaptureWriter,
        rounds: Collection[int],
        on_capture: Callable[[Path], None] | None = None,
        tamper: Callable[[Tensors, int], Tensors] | None = None,
    ) -> None:
        super().__init__(inner)
        self.writer, self.rounds, self.on_capture, self.tamper = writer, rounds, on_capture, tamper
        self._sent: dict[int, Sent] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        if server_round not in self.rounds:
            return messages
        # Most strategies send one record to all, which is then stored once.
        recipients: dict[int, list[Message]] = {}
        for message in messages:
            recipients.setdefault(id(only_arrays(message)[1]), []).append(message)
        for group in recipients.values():
            if self.tamper:
                self._send_tampered(group, self.tamper, server_round)
            sent = self.writer.write_sent(server_round, views(only_arrays(group[0])[1]), bool(self.tamper))
            self._sent.update({message.metadata.dst_node_id: sent for message in group})
        return messages

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        replies = list(replies)
        # First, because some strategies change replies in place.
        if server_round in self.rounds:
            seen = [reply for reply in replies if not reply.has_error()]
            masked = [reply for reply in seen if Header.read(reply).rounding is not None]
            for group in [masked] if masked else [[reply] for reply in seen]:
                self._capture(group)
            if self.tamper:
                # Replies to a tampered model would spoil the one in training.
                return None, None
        return super().aggregate_train(server_round, replies)

    def _capture(self, replies: list[Message]) -> None:
        """One reply, or those that all carry one aggregate."""
        headers, tensors = list(map(Header.read, replies)), views(only_arrays(replies[0])[1])
        senders = [
            Sender(
                header.client,
                header.training,
                header.defenses,
                examples=cast(int, reply.content["metrics"]["num-examples"]),
            )
            for header, reply in zip(headers, replies, strict=True)
        ]
        sent = self._sent[replies[0].metadata.src_node_id]
        path = self.writer.write_reply(sent, senders, tensors, headers[0].rounding or 0.0)
        if self.on_capture:
            self.on_capture(path)

    @staticmethod
    def _send_tampered(
        messages: list[Message], tamper: Callable[[Tensors, int], Tensors], server_round: int
    ) -> None:
        key, honest = only_arrays(messages[0])
        copies = {name: tensor.clone() for name, tensor in views(honest).items()}
        tampered = to_record(tamper(copies, server_round))
        for message in messages:
            message.content = RecordDict({**message.content, key: tampered})
