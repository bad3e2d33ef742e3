"""What `audit` adds to a round of Flower's FedAvg on BERT-base, with three clients and no transport.

python -m benchmarks.capturing

Without transport a round is as short as it can be, so the share is an upper bound.
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity

from fedsim.config.schema import DEFAULT_MODELS
from fedsim.runtime.memory import own_peak_bytes
from fedsim.store.plans import ModelPlan
from strategies.audit import audit

_ROUNDS, _CLIENTS, _BATCH, _TOKENS = 4, 3, 4, 80


class _Nodes:
    def get_node_ids(self) -> list[int]:
        return list(range(2, 2 + _CLIENTS))


def measure(audited: bool) -> tuple[float, float, int]:
    """The median seconds of a round and of the server's part in it, and the peak of memory."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, 1, 1
    plan = ModelPlan(name=DEFAULT_MODELS["en"], task="classification", language="en", labels=("a", "b"))
    model, nodes, seconds, server_seconds = plan.build().train(), _Nodes(), [], []
    strategy: Any = FedAvg()
    arrays = ArrayRecord(model.state_dict())

    def client(message: Message) -> Message:
        model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
        model(torch.randint(1000, 9000, (_BATCH, _TOKENS)), labels=torch.zeros(_BATCH).long()).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
        model.zero_grad()
        content = {
            "arrays": ArrayRecord(model.state_dict()),
            "metrics": MetricRecord({"num-examples": _BATCH}),
        }
        return Message(RecordDict(content), reply_to=message)  # type: ignore[arg-type]

    with tempfile.TemporaryDirectory() as scratch:
        if audited:
            clients: dict[str, Any] = {"batch_size": _BATCH, "steps": 1, "optimizer": "sgd", "lr": 1e-3}
            strategy = audit(
                strategy, model, plan.tokenizer(), Path(scratch), rounds=range(1, _ROUNDS + 1), **clients
            )
        for number in range(1, _ROUNDS + 1):
            start = time.perf_counter()
            messages = strategy.configure_train(number, arrays, ConfigRecord(), nodes)
            sent = time.perf_counter()
            replies = list(map(client, messages))
            received = time.perf_counter()
            arrays = strategy.aggregate_train(number, replies)[0]
            del replies, messages
            seconds.append(time.perf_counter() - start)
            server_seconds.append(seconds[-1] - (received - sent))
    return statistics.median(seconds), statistics.median(server_seconds), own_peak_bytes()


def main() -> None:
    for audited in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            whole, server, peak = pool.submit(measure, audited).result()
        print(
            f"{'Audited' if audited else 'Plain'}: round {whole:.1f} s, server {server:.1f} s,"
            f" {peak / 1e9:.2f} GB"
        )


if __name__ == "__main__":
    main()
