"""The server's side of secure aggregation: Flower's SecAgg+ workflow, under any Message API strategy."""

import json
from collections.abc import Iterable
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.common import FitIns, FitRes
from flwr.compat.common.recorddict_compat import arrayrecord_to_parameters
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid

from fedsim.base.errors import RunError
from fedsim.flower.arrays import only_arrays, to_array, view
from fedsim.flower.header import Header
from fedsim.flower.masking import HEADER, NAMES
from fedsim.store.plans import MaskingSettings
from strategies.wrapper import GridWrapper

# The most that Flower's 32-bit rounding holds. Its default of 2^22 wipes gradients out.
_LEVELS = 1 << 30


class SecureGrid(GridWrapper):
    """Each training reply comes back with the round's weighted mean in place of the client's own arrays."""

    def __init__(self, inner: Grid, settings: MaskingSettings) -> None:
        super().__init__(inner)
        self.settings = settings
        # The last mean's rounding error, as a share of its norm.
        self.relative_error = 0.0

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        asked = {message.metadata.dst_node_id: message for message in messages}
        results = self._run_protocol(asked)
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
        shares, exchange = self.settings.shares, _OneExchange(asked, self.inner)
        workflow = SecAggPlusWorkflow(
            num_shares=shares if len(asked) > shares else 1.0,
            # A missing reply fails the round, so no share is to spare.
            reconstruction_threshold=1.0,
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
        workflow(self.inner, LegacyContext(Context(0, 0, {}, state, {}), strategy=exchange))
        if exchange.results.keys() != asked.keys():
            raise RunError(f"Round {round_number!s} failed: secure aggregation ended without a sum.")
        return exchange.results

    def _mean(self, result: FitRes, sent: ArrayRecord, header: Header, rounding: float) -> ArrayRecord:
        mean, energy, entries = ArrayRecord(), 0.0, 0
        for name, data in zip(sent, result.parameters.tensors, strict=True):
            update = view(Array(dtype="", shape=(), stype="numpy.ndarray", data=data))
            # Zeros are rounded to themselves.
            energy, entries = energy + float(update.norm()) ** 2, entries + int(update.count_nonzero())
            start = view(sent[name]).float() if header.training.upload == "weights" else 0
            mean[name] = to_array((update + start).float())
        self.relative_error = rounding * (entries / energy) ** 0.5 if energy else 0.0
        return mean


class _OneExchange(FedAvg):
    """The workflow drives a legacy strategy. This one sends given messages and keeps what comes back."""

    def __init__(self, asked: dict[int, Message], grid: Grid) -> None:
        super().__init__()
        self.asked, self.grid = asked, grid
        self.results: dict[int, FitRes] = {}

    def configure_fit(
        self, server_round: int, parameters: Any, client_manager: Any
    ) -> list[tuple[Any, FitIns]]:
        instructions = []
        for node, message in self.asked.items():
            arrays = only_arrays(message)[1]
            config: dict[str, Any] = {
                **message.content.config_records["config"],
                NAMES: json.dumps(list(arrays)),
            }
            fit = FitIns(arrayrecord_to_parameters(arrays, keep_input=True), config)
            instructions.append((GridClientProxy(node, self.grid, run_id=0), fit))
        return instructions

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> tuple[None, dict[str, Any]]:
        self.results = {proxy.node_id: result for proxy, result in results}
        return None, {}
