"""What `audit` adds to a round of Flower's FedAvg on BERT-base, with three clients on Ray.

python -m benchmarks.capturing

Audited and plain rounds take turns in one federation. Another, never audited, gives the memory to compare.
"""

import contextlib
import functools
import itertools
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fedsim.config.schema import DEFAULT_MODELS
from fedsim.models import Model
from fedsim.runtime.child import Child, Parent
from fedsim.runtime.environment import child_environment
from fedsim.runtime.memory import own_peak_bytes
from fedsim.runtime.ray_session import start_ray
from fedsim.runtime.resources import BackendConfig, Machine, share_machine
from fedsim.store.plans import ModelPlan
from strategies.audit import audit

_ROUNDS, _CLIENTS, _TOKENS = 7, 3, 80
_TRAINING: dict[str, Any] = {"batch_size": 4, "steps": 1, "optimizer": "sgd", "lr": 1e-3}
_PLAN = ModelPlan(name=DEFAULT_MODELS["en"], task="classification", language="en", labels=("a", "b"))
client_app = ClientApp()


@functools.cache
def _model() -> Model:
    return _PLAN.build().train()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    model, size = _model(), _TRAINING["batch_size"]
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    model(torch.randint(1000, 9000, (size, _TOKENS)), labels=torch.zeros(size).long()).loss.backward()
    torch.optim.SGD(model.parameters(), lr=_TRAINING["lr"]).step()
    model.zero_grad()
    arrays, metrics = ArrayRecord(model.state_dict()), MetricRecord({"num-examples": size})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def serve(parent: Parent, scratch: Path) -> None:
    backend = share_machine(BackendConfig(), Machine.this_one(False), _CLIENTS, 440 << 20)
    start_ray(backend["init_args"], scratch)
    from flwr.simulation import run_simulation

    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        def measure(captured: list[int]) -> None:
            strategy, ends = FedAvg(fraction_evaluate=0, min_train_nodes=_CLIENTS), []
            if captured:
                strategy = audit(
                    strategy, _model(), _PLAN.tokenizer(), scratch / "audit", rounds=captured, **_TRAINING
                )
            arrays = ArrayRecord(_model().state_dict())
            strategy.start(
                grid, arrays, _ROUNDS if captured else 3, evaluate_fn=lambda *_: ends.append(time.monotonic())
            )
            parent.report(
                [[later - earlier for earlier, later in itertools.pairwise(ends)], own_peak_bytes()]
            )

        parent.serve(measure)

    run_simulation(
        server_app, client_app, _CLIENTS, backend_config={"client_resources": backend["client_resources"]}
    )


def main() -> None:
    for captured in ([], list(range(2, _ROUNDS, 2))):
        with contextlib.closing(Child("benchmarks.capturing", {}, child_environment(None))) as child:
            ((seconds, peak),) = child.ask(captured)
        print(f"The server's peak {'with' if captured else 'without'} audit: {peak / 1e9:.2f} GB")
    audited, plain = statistics.median(seconds[1::2]), statistics.median(seconds[2::2])
    print(f"A plain round {plain:.1f} s, an audited one {audited:.1f} s: {audited / plain - 1:+.0%}")


if __name__ == "__main__":
    main()
