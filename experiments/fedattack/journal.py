"""The server's record of a run: what each round carried, and how good the model is."""

from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict

from experiments.fedattack.roster import Roster
from fedsim.base.plugins import short_name
from fedsim.data.tasks import find_task
from fedsim.flower.header import Header
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress, ServerPlan
from fedsim.training.evaluation import Counts
from fedsim.training.perplexity import Losses


class Journal:
    def __init__(self, folder: RunFolder, plan: ServerPlan) -> None:
        self.folder, self.plan = folder, plan
        self.progress = Progress.of(folder)

    def begin(self) -> None:
        """Every node has answered. The rounds are timed from here, and nodes may drop out if allowed to."""
        self.progress = self.progress.model_copy(update={"roll_called": True})
        self.progress.save(self.folder.progress)

    def to_capture(self, round_number: int) -> set[str]:
        """The clients whose replies are kept whole in this round."""
        plan, asked = self.plan, set(self.plan.sampled(round_number))
        if plan.capture_only == "first":
            return asked.difference(*(each["replies"] for each in self.progress.rounds))
        if round_number not in plan.capture_rounds:
            return set()
        if plan.capture_only == "last":
            return {name for name, last in plan.round_of_each("last").items() if last == round_number}
        return asked

    def captured(self, path: Path) -> None:
        """Queue a capture for the attacks, which start once Ray has given its memory back."""
        self.progress.captures.append(path.name)

    def flag_fixed_seed(self) -> None:
        """A node on another host has a config that the server never sees."""
        self.progress = self.progress.model_copy(update={"fixed_seed": True})
        self.progress.save(self.folder.progress)

    def round_done(
        self, round_number: int, headers: list[Header], dropped: dict[str, str], **more: float
    ) -> None:
        """From here on, a resumed run does not repeat this round."""
        replies = {
            header.client: {
                "defenses": [short_name(entry.name) for entry in header.defenses],
                "bytes_sent": header.bytes_sent,
            }
            for header in headers
        }
        # One that leaves after its masked update has come is still in the sum.
        missing = {name: reason for name, reason in sorted(dropped.items()) if name not in replies}
        self.progress.rounds.append({"round": round_number, "replies": replies, "dropped": missing, **more})
        self.progress.save(self.folder.progress)

    def evaluate_if_due(self, round_number: int, arrays: ArrayRecord, roster: Roster) -> None:
        """Have every client score the model on its own dev and test records."""
        done = [entry["round"] for entry in self.progress.evaluations]
        if round_number not in self.plan.evaluate_rounds or round_number in done:
            return
        content, grid = (
            RecordDict({"arrays": arrays, "config": ConfigRecord({"server-round": round_number})}),
            roster.everyone(f"Evaluation after round {round_number}"),
        )
        replies = grid.send_and_receive(Message(content, node, MessageType.EVALUATE) for node in roster.names)
        counts = {
            roster.names[reply.metadata.src_node_id]: cast(dict[str, list[Any]], reply.content["metrics"])
            for reply in replies
        }

        def score(totals: list[list[Any]]) -> float | None:
            if find_task(self.plan.model.task).is_causal:
                return Losses.total(Losses(*each) for each in totals).perplexity
            return Counts.total(Counts(*each) for each in totals).f1

        pooled = {part: score([each[part] for each in counts.values()]) for part in ("dev", "test")}
        clients = {
            name: {part: score([totals]) for part, totals in counts[name].items()}
            for name in self.plan.clients
            if name in counts
        }
        self.progress.evaluations.append({"round": round_number, **pooled, "clients": clients})
        self.progress.save(self.folder.progress)

    def finish(self) -> None:
        self.progress.model_copy(update={"finished": True}).save(self.folder.progress)
