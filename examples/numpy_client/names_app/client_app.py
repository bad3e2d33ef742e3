"""The clients. Lines that end in `# fedsim` are all that the audit adds."""

import torch
from flwr.app import Context
from flwr.client import Client, ClientApp, NumPyClient
from flwr.common import NDArrays

from fedsim import RecordTruth  # fedsim
from names_app.task import get_model, get_weights, load_note, set_weights


class TaggerClient(NumPyClient):
    def __init__(self, name: str, lr: float, partition: int) -> None:
        self.name, self.lr, self.partition, self.model = name, lr, partition, get_model(name)

    def fit(self, parameters: NDArrays, config: dict) -> tuple[NDArrays, int, dict]:
        set_weights(self.model, parameters)
        optimizer = torch.optim.SGD(self.model.eval().parameters(), lr=self.lr)
        self.model(**load_note(self.name, f"{self.partition} {config['round']}")).loss.backward()
        optimizer.step()
        return get_weights(self.model), 1, {}

    @torch.no_grad()
    def evaluate(self, parameters: NDArrays, config: dict) -> tuple[float, int, dict]:
        set_weights(self.model, parameters)
        notes = [load_note(self.name, f"{self.partition} test {number}") for number in range(5)]
        return sum(float(self.model.eval()(**note).loss) for note in notes) / len(notes), len(notes), {}


def client_fn(context: Context) -> Client:
    config = context.run_config
    return TaggerClient(config["model-name"], config["lr"], context.node_config["partition-id"]).to_client()


mods: list = []
mods.append(RecordTruth(rounds=[2]))  # fedsim
app = ClientApp(client_fn, mods=mods)
