"""Which node is which client, and who takes part in a round."""

import time
from typing import cast

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedsim.base.errors import RunError
from fedsim.flower.node import ROLL_CALL
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ServerPlan
from strategies.strict import StrictGrid

# A node's first answer waits for its libraries to load, however short the run's own timeout is.
_START_SECONDS = 300


class Roster:
    def __init__(self, grid: Grid, plan: ServerPlan, folder: RunFolder) -> None:
        self.grid, self.plan = grid, plan
        patience = max(plan.timeout, _START_SECONDS)
        nodes = {node: f"node {node}" for node in self._wait_for_nodes(patience)}
        call = ConfigRecord({"folder": str(folder.path), "model": plan.model.model_dump_json()})
        messages = [Message(RecordDict({ROLL_CALL: call}), node, MessageType.QUERY) for node in nodes]
        replies = StrictGrid(grid, nodes, "The roll call", patience).send_and_receive(messages)
        answers = {reply.metadata.src_node_id: str(reply.content[ROLL_CALL]["client"]) for reply in replies}
        self.names = {node: name for node, name in answers.items() if name}
        # What each reply will weigh in the mean. 0: its batch size.
        self.examples = {
            reply.metadata.src_node_id: cast(int, reply.content[ROLL_CALL]["examples"]) for reply in replies
        }
        self.fixed_seed = any(reply.content[ROLL_CALL].get("fixed-seed") for reply in replies)
        if sorted(self.names.values()) != sorted(plan.clients):
            raise RunError(
                f"The nodes answer as {sorted(self.names.values())}, but the config's clients are "
                f"{sorted(plan.clients)}. Start one node for each."
            )

    def everyone(self, stage: str) -> StrictGrid:
        return StrictGrid(self.grid, self.names, stage, self.plan.timeout, self.plan.server.min_clients)

    def sample(self, round_number: int) -> StrictGrid:
        chosen = self.plan.sampled(round_number)
        names = {node: name for node, name in self.names.items() if name in chosen}
        return StrictGrid(
            self.grid, names, f"Round {round_number}", self.plan.timeout, self.plan.server.min_clients
        )

    def _wait_for_nodes(self, patience: float) -> list[int]:
        deadline, needed = time.monotonic() + patience, len(self.plan.clients)
        while len(nodes := list(self.grid.get_node_ids())) < needed:
            if time.monotonic() > deadline:
                raise RunError(f"Only {len(nodes)} of {needed} nodes joined within {patience:g} s.")
            time.sleep(0.2)
        return nodes
