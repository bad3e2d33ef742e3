"""How a user's own Flower app ends under `flower-simulation`."""

import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from fedsim import RunError
from fedsim.runtime import project
from tests.grid import InProcessGrid


class Engine(InProcessGrid):
    """As in Flower's engine, a client's exception becomes an error reply."""

    def deliver(self, message):
        try:
            return super().deliver(message)
        except Exception as error:
            return Message(Error(0, str(error)), reply_to=message)


def serve(server, client):
    """The child process's work, with the in-process grid for Ray and Flower's engine."""

    def run_simulation(server_app, client_app, nodes, backend_config):
        server_app(Engine(nodes, client_app), Context(1, 1, {}, RecordDict(), {}))

    parent = SimpleNamespace(serve=lambda simulate: simulate({}))
    with (
        mock.patch.dict(globals(), SERVER=server, CLIENT=client),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.object(project, "start_ray"),
        mock.patch("flwr.simulation.run_simulation", run_simulation),
    ):
        project.serve(parent, None, ".", [f"{__name__}:SERVER", f"{__name__}:CLIENT"], 2, mock.MagicMock())


def fedavg(grid, context):
    FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([np.ones(2)]), num_rounds=2)


def client_with(*behaviours):
    def client(message, context):
        behaviour = behaviours[context.node_config["partition-id"]]
        if behaviour == "raises":
            raise ValueError("a private note")
        content = RecordDict(
            {"arrays": ArrayRecord([np.ones(2)]), "metrics": MetricRecord({"num-examples": 1})}
        )
        return Message(content, reply_to=message) if behaviour == "trains" else None

    return client


@pytest.mark.parametrize(
    ("behaviours", "cause"),
    [
        (("raises", "raises"), "4 of 4 'train' messages failed on the client"),
        (("trains", "raises"), "2 of 4 'train' messages failed on the client"),
        (("silent", "silent"), "4 of 4 'train' messages got no reply"),
        (("silent", "raises"), "failed on the client and 2 of 4 'train' messages got no reply"),
    ],
)
def test_failed_training_fails_the_command(behaviours, cause):
    with pytest.raises(RunError, match=cause) as error:
        serve(fedavg, client_with(*behaviours))
    assert "private note" not in str(error.value)


def test_an_app_that_pulls_replies_itself_need_not_wait_for_all():
    def server(grid, context):
        grid.pull_messages(grid.push_messages(Message(RecordDict(), node, "train") for node in (2, 3)))

    serve(server, client_with("trains", "silent"))
    for behaviours, cause in [(("silent", "silent"), "2 of 2 .* no reply"), (("trains", "raises"), "1 of 2")]:
        with pytest.raises(RunError, match=cause):
            serve(server, client_with(*behaviours))


def test_a_server_that_raises_or_exits_fails_the_command():
    serve(lambda grid, context: sys.exit(0), None)
    with pytest.raises(RunError, match="exited with: 4"):
        serve(lambda grid, context: sys.exit(4), None)
    with pytest.raises(ZeroDivisionError):
        serve(lambda grid, context: 1 / 0, None)


class OnlyFits(NumPyClient):
    def fit(self, parameters, config):
        return parameters, 1, {}


class Raises(NumPyClient):
    def fit(self, parameters, config):
        raise ValueError


def test_a_legacy_client_must_fit_but_need_not_evaluate():
    def serve_legacy(client):
        strategy = LegacyFedAvg(initial_parameters=ndarrays_to_parameters([np.ones(2)]))
        parts = ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=1))
        serve(ServerApp(server_fn=lambda context: parts), ClientApp(lambda context: client.to_client()))

    serve_legacy(OnlyFits())
    for client, cause in [(Raises(), "failed on the client"), (NumPyClient(), "could not fit")]:
        with pytest.raises(RunError, match=f"2 of 2 'train' messages .*{cause}"):
            serve_legacy(client)
