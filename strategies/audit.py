"""The curious server for an app of your own. `audit` is public: docs/own-training.md shows its use."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedsim.base.errors import InputError, RunError
from fedsim.base.tensors import Tensors
from fedsim.config.validation import validate
from fedsim.flower.arrays import only_arrays, views
from fedsim.flower.private import ClientProxy, parameters_to_arrayrecord
from fedsim.foreign.declared import Declared
from fedsim.foreign.recorder import Outgoing, Recorder
from fedsim.foreign.truth import Rounds, check_rounds, is_captured, node_name
from fedsim.models import Model, Tokenizer
from strategies.wrapper import Aggregate, Wrapper

__all__ = ["audit"]

AnyStrategy = TypeVar("AnyStrategy", bound=Strategy | LegacyStrategy)


def audit(
    strategy: AnyStrategy,
    model: Model,
    tokenizer: Tokenizer,
    out: str | Path,
    *,
    rounds: Rounds = "first",
    names: Sequence[str] | None = None,
    **training: object,
) -> AnyStrategy:
    """`strategy`, which also keeps sums of all replies in the new folder `out`, for `fedsim attack`.

    The replies of `rounds` are kept whole too: each client's `first`, `all`, or those of a list.
    `training` says how the clients train: batch_size, optimizer, lr, and steps or epochs at the least.
    `names` gives the tensors' order where arrays have no names and follow none of the model's own orders.
    """
    if not isinstance(strategy, Strategy | LegacyStrategy):
        raise InputError(f"audit takes a Flower strategy, and got {type(strategy).__name__}.")
    if isinstance(strategy, Strategy) and type(strategy).start is not Strategy.start:
        raise InputError(
            f"{type(strategy).__name__} has a `start` of its own, which would pass the audit by."
        )
    check_rounds(rounds)
    recorder = Recorder(model, tokenizer, validate(Declared, training, "audit"), names)
    recorder.open(Path(out))
    wrapper = _Audited if isinstance(strategy, Strategy) else _AuditedLegacy
    return cast(AnyStrategy, wrapper(strategy, _Tap(recorder, rounds)))  # type: ignore[arg-type]


class _Tap:
    """Writes captures before the strategy aggregates, so a failure leaves the model as it was."""

    def __init__(self, recorder: Recorder, rounds: Rounds) -> None:
        self.recorder, self.rounds = recorder, rounds
        self._replied: set[str] = set()
        self._has_replies = False
        self._sent: dict[str, Outgoing] = {}

    def sending(
        self, round_number: int, outgoing: Sequence[tuple[int | str, ArrayRecord | Parameters]]
    ) -> None:
        # Most strategies send one object to all, which is then stored once.
        files: dict[int, Outgoing] = {}
        captured = self._wants(round_number, [node_name(node) for node, _ in outgoing])
        with _loudly(round_number):
            for node, arrays in outgoing:
                if id(arrays) not in files:
                    files[id(arrays)] = self.recorder.sent(round_number, _tensors(arrays), captured)
                self._sent[node_name(node)] = files[id(arrays)]

    def receiving(
        self, round_number: int, incoming: Sequence[tuple[int | str, ArrayRecord | Parameters, float | None]]
    ) -> None:
        # Under Flower's SecAgg+, every result carries one object: the aggregate.
        groups: dict[int, list[tuple[str, ArrayRecord | Parameters, float | None]]] = {}
        for node, arrays, examples in incoming:
            groups.setdefault(id(arrays), []).append((node_name(node), arrays, examples))
        replies = []
        for group in groups.values():
            counts = {
                name: None if examples is None else int(examples)
                for name, _, examples in sorted(group, key=lambda each: each[0])
            }
            sent, reply = self._sent[group[0][0]], _tensors(group[0][1])
            described = self.recorder.describe(counts, sent, reply)
            replies.append(described._replace(is_captured=self._wants(round_number, counts)))
            self._replied.update(counts)
        self._has_replies = bool(replies)
        if replies:
            with _loudly(round_number):
                self.recorder.keep(replies)
        self._sent.clear()

    def aggregated(self, round_number: int, arrays: ArrayRecord | Parameters | None) -> None:
        if self._has_replies:
            with _loudly(round_number):
                self.recorder.finish(_tensors(arrays) if arrays else None)

    def _wants(self, round_number: int, nodes: Collection[str]) -> bool:
        return is_captured(self.rounds, round_number, is_first=not self._replied.issuperset(nodes))


@contextmanager
def _loudly(round_number: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"The capture of round {round_number} cannot be written, so the round was not applied: {error}"
        ) from error


def _tensors(arrays: ArrayRecord | Parameters) -> Tensors:
    return views(
        arrays if isinstance(arrays, ArrayRecord) else parameters_to_arrayrecord(arrays, keep_input=True)
    )


class _Audited(Wrapper):
    def __init__(self, inner: Strategy, tap: _Tap) -> None:
        super().__init__(inner)
        self._tap = tap

    def __getattr__(self, name: str) -> object:
        return getattr(self.inner, name)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._tap.sending(
            server_round, [(each.metadata.dst_node_id, only_arrays(each)[1]) for each in messages]
        )
        return messages

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        replies = list(replies)
        seen = [reply for reply in replies if not reply.has_error()]
        self._tap.receiving(
            server_round,
            [(each.metadata.src_node_id, only_arrays(each)[1], self._examples(each)) for each in seen],
        )
        arrays, metrics = super().aggregate_train(server_round, replies)
        self._tap.aggregated(server_round, arrays)
        return arrays, metrics

    def _examples(self, reply: Message) -> Any:
        key = getattr(self.inner, "weighted_by_key", "num-examples")
        return next((record[key] for record in reply.content.metric_records.values() if key in record), None)


class _AuditedLegacy(LegacyStrategy):
    def __init__(self, inner: LegacyStrategy, tap: _Tap) -> None:
        self.inner, self._tap = inner, tap

    def __getattr__(self, name: str) -> object:
        return getattr(self.inner, name)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        instructions = self.inner.configure_fit(server_round, parameters, client_manager)
        self._tap.sending(server_round, [(proxy.cid, fit.parameters) for proxy, fit in instructions])
        return instructions

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        self._tap.receiving(
            server_round, [(proxy.cid, fit.parameters, fit.num_examples) for proxy, fit in results]
        )
        parameters, metrics = self.inner.aggregate_fit(server_round, results, failures)
        self._tap.aggregated(server_round, parameters)
        return parameters, metrics

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return self.inner.initialize_parameters(client_manager)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        return self.inner.configure_evaluate(server_round, parameters, client_manager)

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        return self.inner.aggregate_evaluate(server_round, results, failures)

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, dict[str, Scalar]] | None:
        return self.inner.evaluate(server_round, parameters)
