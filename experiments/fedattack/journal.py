"""The server's record of a run: what each round carried, and how good the model is."""

from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedsim.flower.header import Header
from fedsim.plugins import short_name
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress, ServerPlan
from fedsim.training.evaluation import Tally
from strategies.strict import require_all


class Journal:
    def __init__(self, folder: RunFolder, plan: ServerPlan, grid: Grid, timeout: float) -> None:
        self.folder, self.plan, self.grid, self.timeout = folder, plan, grid, timeout
        self.progress = Progress()

    def captured(self, path: Path) -> None:
        """Queue a capture for the attacks, which start once Ray has given its memory back."""
        self.progress.captures.append(path.name)
        self.progress.save(self.folder.progress)

    def round_done(self, round_number: int, headers: list[Header]) -> None:
        replies = {
            header.client: {
                "defenses": [short_name(entry.name) for entry in header.defenses],
                "bytes_sent": header.bytes_sent,
            }
            for header in headers
        }
        self.progress.rounds.append({"round": round_number, "replies": replies})
        self.progress.save(self.folder.progress)

    def evaluate(self, round_number: int, arrays: ArrayRecord) -> None:
        """Have every client score the model on its own dev and test records."""
        if round_number not in self.plan.evaluate_rounds:
            return
        content = RecordDict({"arrays": arrays})
        messages = [Message(content, node, MessageType.EVALUATE) for node in self.grid.get_node_ids()]
        replies = self.grid.send_and_receive(messages, timeout=self.timeout)
        tallies = {
            str(reply.content["sender"]["client"]): {
                part: Tally(*cast(list[int], counts)) for part, counts in reply.content["metrics"].items()
            }
            for reply in require_all(replies, len(messages), f"Evaluation after round {round_number}")
        }
        entry: dict[str, Any] = {"round": round_number}
        for part in ("dev", "test"):
            entry[part] = Tally(*map(sum, zip(*(own[part] for own in tallies.values()), strict=True))).score
        entry["clients"] = {
            name: {part: tally.score for part, tally in tallies[name].items()} for name in self.plan.clients
        }
        self.progress.evaluations.append(entry)
        self.progress.save(self.folder.progress)
