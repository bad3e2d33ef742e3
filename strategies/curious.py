"""The honest-but-curious server: it follows the protocol, and keeps what it sees."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedsim.attack.summing import Received, SumWriter
from fedsim.base.tensors import Tensors
from fedsim.flower.arrays import only_arrays, to_record, views
from fedsim.flower.header import Header
from fedsim.store.captures import CaptureWriter, Sender, Sent
from strategies.wrapper import Aggregate, Wrapper


class HonestButCurious(Wrapper):
    """Keeps some replies whole, and adds all of them to running sums.

    Args:
        wanted: From a round to the clients whose replies are kept whole in it.
        on_capture: Is handed the path of each.
        tamper: Changes the weights that go out in those rounds. The server is then honest no longer, and
            learns nothing from them.
        noise: The deviation of the noise that `inner` adds to a mean of one reply.
    """

    def __init__(
        self,
        inner: Strategy,
        writer: CaptureWriter,
        wanted: Callable[[int], Collection[str]],
        on_capture: Callable[[Path], None] | None = None,
        tamper: Callable[[Tensors, int], Tensors] | None = None,
        noise: float = 0.0,
    ) -> None:
        super().__init__(inner)
        self.writer, self.wanted, self.on_capture, self.tamper = writer, wanted, on_capture, tamper
        self.sums, self.noise = SumWriter(writer), noise
        self._sent: dict[int, tuple[Sent, Tensors]] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        is_captured = bool(self.wanted(server_round))
        # Most strategies send one record to all, which is then stored once.
        recipients: dict[int, list[Message]] = {}
        for message in messages:
            recipients.setdefault(id(only_arrays(message)[1]), []).append(message)
        for group in recipients.values():
            if self.tamper and is_captured:
                self._send_tampered(group, self.tamper, server_round)
            weights = views(only_arrays(group[0])[1])
            sent = Sent.of(server_round, weights)
            if is_captured:
                sent = self.writer.write_sent(server_round, weights, bool(self.tamper))
            self._sent.update({message.metadata.dst_node_id: (sent, weights) for message in group})
        return messages

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        replies, wanted = list(replies), self.wanted(server_round)
        # First, because some strategies change replies in place.
        seen = [reply for reply in replies if not reply.has_error()]
        masked = [reply for reply in seen if Header.read(reply).rounding is not None]
        received = [
            self._receive(group, wanted) for group in ([masked] if masked else [[each] for each in seen])
        ]
        self._sent.clear()
        if self.tamper and wanted:
            # Replies to a tampered model would spoil the one in training.
            return None, None
        if not received:
            return super().aggregate_train(server_round, replies)
        self.sums.add(received)
        del received
        arrays, metrics = super().aggregate_train(server_round, replies)
        self.sums.finish(views(arrays) if arrays else None, self.noise / len(seen))
        return arrays, metrics

    def _receive(self, replies: list[Message], wanted: Collection[str]) -> Received:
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
        sent, weights = self._sent[replies[0].metadata.src_node_id]
        capture = self.writer.describe(sent, senders, tensors, headers[0].rounding or 0.0)
        if is_captured := any(each.name in wanted for each in senders):
            path = self.writer.keep(capture, tensors)
            if self.on_capture:
                self.on_capture(path)
        return Received(capture, weights, tensors, sum(each.examples or 1 for each in senders), is_captured)

    @staticmethod
    def _send_tampered(
        messages: list[Message], tamper: Callable[[Tensors, int], Tensors], server_round: int
    ) -> None:
        key, honest = only_arrays(messages[0])
        copies = {name: tensor.clone() for name, tensor in views(honest).items()}
        tampered = to_record(tamper(copies, server_round))
        for message in messages:
            message.content = RecordDict({**message.content, key: tampered})
