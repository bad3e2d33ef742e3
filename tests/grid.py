"""The real ServerApp and ClientApp in one process, for tests that are not about Ray."""

import contextlib
import copy
import threading
import uuid
from types import SimpleNamespace
from unittest import mock

from flwr.app import Context, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from experiments.fedattack import client_app, server_app
from experiments.fedattack.server import Server
from fedsim.config.loading import load_config
from fedsim.planning.launch import Launch
from fedsim.planning.run import plan_run
from fedsim.runtime.launch import Runtime
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ServerPlan
from fedsim.workflow.job import Job
from tests.helpers import TINY

DEFAULTS = {
    "model": TINY,
    "clients": {"a": "builtin:medical", "b": "builtin:legal"},
    "rounds": 1,
    "batch_size": 2,
    "max_length": 24,
    "dropout": False,
    "attacks": [],
    "private_seed": 0,
}


class InProcessGrid:
    def __init__(self, nodes, app=client_app, run_config=None):
        # Flower stamps these on every message that a server makes.
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, 1, 1
        self.app, self.waiting, self.run = app, {}, SimpleNamespace(run_id=1)
        # Legacy strategies send from threads, and transformers cannot load two models at once.
        self.one_at_a_time = threading.Lock()
        self.contexts = {
            index + 2: Context(
                1, index + 2, {"partition-id": index, "num-partitions": nodes}, RecordDict(), run_config or {}
            )
            for index in range(nodes)
        }

    def get_node_ids(self):
        return list(self.contexts)

    def push_messages(self, messages):
        for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
            message.metadata.__dict__["_message_id"] = name = str(uuid.uuid4())
            with self.one_at_a_time:
                self.waiting[name] = self.deliver(copy.deepcopy(message))
        return [message.metadata.message_id for message in messages]

    def deliver(self, message):
        return self.app(message, self.contexts[message.metadata.dst_node_id])

    def pull_messages(self, names):
        return [self.waiting.pop(name) for name in names if self.waiting.get(name)]

    def send_and_receive(self, messages, timeout=None):
        return self.pull_messages(self.push_messages(list(messages)))


class InProcess(Runtime):
    def __init__(self, grid=InProcessGrid):
        super().__init__()
        self.grid = grid

    def train(self, folder, config, watch):
        Server(self.grid(len(ServerPlan.load(folder.server_plan).clients)), folder).train()


@contextlib.contextmanager
def without_ray():
    """Within it, commands, studies and `fedsim.run` train on the in-process grid."""
    with mock.patch.object(Runtime, "train", InProcess().train), mock.patch("fedsim.cli.startup.fork_server"):
        yield


def run_job(out, grid=InProcessGrid, resume=False, **settings):
    """The results of the whole job."""
    return Job(load_config({**DEFAULTS, **settings}), InProcess(grid)).run(out, resume).as_data()


def set_up(path, monkeypatch, **settings):
    plan, folder = plan_run(load_config({**DEFAULTS, **settings}), Launch()), RunFolder.create(path / "run")
    plan.save(folder)
    monkeypatch.setenv("FEDSIM_RUN_FOLDER", str(folder.path))
    return folder, InProcessGrid(len(plan.clients))


def serve(path, monkeypatch, **settings):
    folder, grid = set_up(path, monkeypatch, **settings)
    server_app(grid, Context(1, 1, {}, RecordDict(), {}))
    return folder
