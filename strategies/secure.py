"""The server's side of secure aggregation: Flower's SecAgg+ workflow, under any Message API strategy."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.common import FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager, LegacyContext
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp import Grid

from fedsim.flower.arrays import only_arrays, to_array, view, view_of
from fedsim.flower.header import Header
from fedsim.flower.masking import HEADER, NAMES, as_flower_sent_it
from fedsim.flower.private import (
    MAIN_CONFIGS_RECORD,
    MAIN_PARAMS_RECORD,
    RECORD_KEY_CONFIGS,
    ClientProxy,
    GridClientProxy,
    Key,
    Stage,
    arrayrecord_to_parameters,
    secaggplus_constants,
)
from fedsim.store.plans import MaskingSettings
from strategies.strict import StrictGrid
from strategies.wrapper import GridWrapper

# The most that Flower's 32-bit rounding holds. Its default of 2^22 wipes gradients out.
_LEVELS = 1 << 30


class SecureGrid(GridWrapper):
    """Each training reply comes back with the round's weighted mean in place of the client's own arrays."""

    def __init__(self, inner: StrictGrid, settings: MaskingSettings) -> None:
        super().__init__(inner)
        self.round, self.settings = inner, settings
        # The last mean's rounding error, as a share of its norm.
        self.relative_error = 0.0

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        asked = {message.metadata.dst_node_id: message for message in messages}
        while True:
            with contextlib.suppress(_EarlyDropout):
                results = self._run_protocol(
                    {node: asked[node] for node in asked.keys() - self.round.dropped}
                )
                break
        headers = {
            node: Header.model_validate_json(str(result.metrics[HEADER])) for node, result in results.items()
        }
        weight = sum(result.num_examples for result in results.values()) / self.settings.max_weight
        # Rounding at random errs by a sixth of a squared step, on average.
        rounding = 2 * self.settings.clipping_range / _LEVELS * (len(results) / 6) ** 0.5 / weight
        first = next(iter(results))
        mean = self._mean(results[first], only_arrays(asked[first])[1], headers[first], rounding)
        replies = []
        for node, result in results.items():
            metrics = MetricRecord({"num-examples": result.num_examples})
            replies.append(Message(RecordDict({"arrays": mean, "metrics": metrics}), reply_to=asked[node]))
            headers[node].model_copy(update={"rounding": rounding}).attach(replies[-1])
        return replies

    def _run_protocol(self, asked: dict[int, Message]) -> dict[int, FitRes]:
        shares, exchange = min(self.settings.shares, len(asked)), _OneExchange(asked, self.inner)
        # Enough to spare for every dropout that is allowed, but in a larger round never half of them.
        needed = max(shares - len(asked) + self.round.fewest, (shares // 2 + 1) * (shares < len(asked)))
        workflow = SecAggPlusWorkflow(
            num_shares=shares if len(asked) > shares else 1.0,
            reconstruction_threshold=needed / shares,
            max_weight=float(self.settings.max_weight),
            clipping_range=self.settings.clipping_range,
            quantization_range=_LEVELS,
            modulus_range=max(1 << 32, _LEVELS << len(asked).bit_length()),
        )
        round_number = next(iter(asked.values())).content.config_records["config"]["server-round"]
        state = RecordDict(
            {
                MAIN_CONFIGS_RECORD: ConfigRecord({Key.CURRENT_ROUND: round_number}),
                MAIN_PARAMS_RECORD: ArrayRecord(),
            }
        )
        workflow(_Stages(self.round), LegacyContext(Context(0, 0, {}, state, {}), strategy=exchange))
        if not exchange.results:
            raise self.round.failure(
                " Too few of one client's neighbours are left to unmask. Raise secure_aggregation's shares."
            )
        return exchange.results

    def _mean(self, result: FitRes, sent: ArrayRecord, header: Header, rounding: float) -> ArrayRecord:
        mean, energy, entries = ArrayRecord(), 0.0, 0
        for name, data in zip(sent, result.parameters.tensors, strict=True):
            update = view_of(data)
            # Zeros are rounded to themselves.
            energy, entries = energy + float(update.norm()) ** 2, entries + int(update.count_nonzero())
            start = view(sent[name]).float() if header.training.upload == "weights" else 0
            mean[name] = to_array((update + start).float())
        self.relative_error = rounding * (entries / energy) ** 0.5 if energy else 0.0
        return mean


class _EarlyDropout(Exception):
    """Flower recovers only the masks of clients that have shared their keys. Nobody has trained by then."""


class _Stages(GridWrapper):
    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        messages = list(messages)
        stage = messages[0].content.config_records[RECORD_KEY_CONFIGS][secaggplus_constants.Key.STAGE]
        replies = list(self.inner.send_and_receive(messages))
        if len(replies) < len(messages) and stage in (Stage.SETUP, Stage.SHARE_KEYS):
            raise _EarlyDropout
        return list(map(as_flower_sent_it, replies))


class _OneExchange(FedAvg):
    """The workflow drives a legacy strategy. This one sends given messages and keeps what comes back."""

    def __init__(self, asked: dict[int, Message], grid: Grid) -> None:
        super().__init__()
        self.asked, self.grid = asked, grid
        self.results: dict[int, FitRes] = {}

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        instructions: list[tuple[ClientProxy, FitIns]] = []
        for node, message in self.asked.items():
            arrays = only_arrays(message)[1]
            config: dict[str, Any] = {
                **message.content.config_records["config"],
                NAMES: json.dumps(list(arrays)),
            }
            fit = FitIns(arrayrecord_to_parameters(arrays, keep_input=True), config)
            instructions.append((GridClientProxy(node, self.grid, run_id=0), fit))
        return instructions

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: object
    ) -> tuple[None, dict[str, Scalar]]:
        self.results = {proxy.node_id: result for proxy, result in results}
        return None, {}
