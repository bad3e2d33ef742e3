"""What `audit` adds to a round of Flower's FedAvg on BERT-base, with three clients on Ray.

python -m benchmarks.capturing

Audited and plain rounds take turns in one federation.
"""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy

from fedsim.config.schema import DEFAULT_MODELS
from fedsim.defense.agreed import AgreedModel
from fedsim.models import Model
from fedsim.planning.resources import BackendConfig, Machine, share_machine
from fedsim.runtime.child import Child, Parent
from fedsim.runtime.environment import child_environment
from fedsim.runtime.memory import own_peak_bytes
from fedsim.runtime.ray_session import start_ray
from strategies.audit import audit
from strategies.wrapper import Aggregate, Wrapper

_ROUNDS, _CLIENTS, _TOKENS = 7, 3, 80
_TRAINING: dict[str, Any] = {"batch_size": 4, "steps": 1, "optimizer": "sgd", "lr": 1e-3}
_PLAN = AgreedModel(name=DEFAULT_MODELS["en"], task="classification", language="en", labels=("a", "b"))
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


class _BeforeAudit(Wrapper):
    def __init__(self, inner: Strategy) -> None:
        super().__init__(inner)
        self.held: list[int] = []

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        # Flower's own peak varies by more than an update, so Linux is told to forget it.
        Path("/proc/self/clear_refs").write_text("5")
        self.held.append(own_peak_bytes())
        return super().aggregate_train(server_round, replies)


class _AfterAudit(Wrapper):
    def __init__(self, inner: Strategy) -> None:
        super().__init__(inner)
        self.peaks: list[int] = []

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        self.peaks.append(own_peak_bytes())
        return super().aggregate_train(server_round, replies)


def serve(parent: Parent, scratch: Path) -> None:
    backend = share_machine(BackendConfig(), Machine.this_one(False), _CLIENTS, 440 << 20)
    start_ray(backend["init_args"], scratch, backend["object_store_wanted"])
    from fedsim.flower.private import run_simulation

    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        def measure(captured: list[int]) -> None:
            inner, ends = _AfterAudit(FedAvg(fraction_evaluate=0, min_train_nodes=_CLIENTS)), []
            outer = _BeforeAudit(
                audit(inner, _model(), _PLAN.tokenizer(), scratch / "audit", rounds=captured, **_TRAINING)
            )
            arrays = ArrayRecord(_model().state_dict())
            outer.start(grid, arrays, _ROUNDS, evaluate_fn=lambda *_: ends.append(time.monotonic()))
            seconds = [later - earlier for earlier, later in itertools.pairwise(ends)]
            added = max(after - before for before, after in zip(outer.held, inner.peaks, strict=True))
            parent.report([seconds, added])

        parent.serve(measure)

    run_simulation(
        server_app, client_app, _CLIENTS, backend_config={"client_resources": backend["client_resources"]}
    )


def main() -> None:
    with contextlib.closing(Child("benchmarks.capturing", {}, child_environment(None))) as child:
        ((seconds, added),) = child.ask(list(range(2, _ROUNDS, 2)))
    print(f"Keeping the replies adds at most {added / 1e6:.0f} MB to the server")
    audited, plain = statistics.median(seconds[1::2]), statistics.median(seconds[2::2])
    print(f"A plain round {plain:.1f} s, an audited one {audited:.1f} s: {audited / plain - 1:+.0%}")


if __name__ == "__main__":
    main()
