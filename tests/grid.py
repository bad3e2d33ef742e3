"""The real ServerApp and ClientApp in one process, for tests that are not about Ray."""

from flwr.app import Context, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from experiments.fedattack import client_app, server_app
from fedsim.config.loading import load_config
from fedsim.planning import plan_run
from fedsim.runtime.launch import Launch
from fedsim.store.folder import RunFolder
from tests.helpers import TINY


class InProcessGrid:
    def __init__(self, nodes):
        self.contexts = {
            index + 2: Context(1, index + 2, {"partition-id": index}, RecordDict(), {})
            for index in range(nodes)
        }

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, timeout=None):
        ordered = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        return [client_app(message, self.contexts[message.metadata.dst_node_id]) for message in ordered]


def set_up(path, monkeypatch, **settings):
    defaults = {
        "model": TINY,
        "clients": {"a": "builtin:medical", "b": "builtin:legal"},
        "rounds": 1,
        "batch_size": 2,
        "max_length": 24,
        "dropout": False,
        "attacks": [],
    }
    plan, folder = plan_run(load_config({**defaults, **settings}), Launch()), RunFolder.create(path / "run")
    plan.save(folder)
    monkeypatch.setenv("FEDSIM_RUN_FOLDER", str(folder.path))
    # Flower stamps these on every message that a server makes.
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, 1, 1
    return folder, InProcessGrid(len(plan.clients))


def serve(path, monkeypatch, **settings):
    folder, grid = set_up(path, monkeypatch, **settings)
    server_app(grid, Context(1, 1, {}, RecordDict(), {}))
    return folder
