"""How a node finds its own plan, at the roll call that opens a run."""

import functools
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict

from fedsim.base.errors import InputError
from fedsim.client.participant import Participant
from fedsim.flower.mods import error_reply
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan, ModelPlan

ROLL_CALL = "roll-call"
_STATE = "fedsim-node"


def answer_roll_call(message: Message, context: Context) -> Message:
    """Say which client this node is. A simulated node that the run has no client for says nothing."""
    call = message.content.config_records[ROLL_CALL]
    model = ModelPlan.model_validate_json(str(call["model"]))
    try:
        folder, plan = _locate(context, RunFolder(Path(str(call["folder"]))), model)
    except InputError as error:
        return refusal(message, context, str(error))
    context.state[_STATE] = ConfigRecord(
        {"plan": str(plan), "folder": str(folder.path), "run": str(model.run_id)}
    )
    own = participant_of(context).plan if plan.exists() else None
    answer = ConfigRecord({"client": own.name if own else "", "examples": (own and own.examples) or 0})
    return Message(RecordDict({ROLL_CALL: answer}), reply_to=message)


def _locate(context: Context, offered: RunFolder, model: ModelPlan) -> tuple[RunFolder, Path]:
    """A SuperNode goes by its own --node-config alone, whatever the server offers."""
    own = {key: str(value) for key, value in context.node_config.items()}
    if "plan" in own:
        return RunFolder(Path(own["out"])), Path(own["plan"])
    if {"config", "client", "out"} <= own.keys():
        from fedsim.planning.hosts import prepare_node

        folder = prepare_node(Path(own["config"]), own["client"], Path(own["out"]), model)
        return folder, folder.client_plan(0)
    if own.keys() != {"partition-id", "num-partitions"}:
        raise InputError(
            """Start the SuperNode with --node-config 'config="FILE" client="NAME" out="DIR"'."""
        )
    return offered, offered.client_plan(int(own["partition-id"]))


def refusal(message: Message, context: Context, reason: str) -> Message:
    """A reason may quote private text, so a node on a host of its own keeps it in its log."""
    if "config" not in context.node_config:
        return error_reply(message, reason)
    print(f"fedsim: {reason}", flush=True)
    return error_reply(message, "it failed. The reason is in its SuperNode's log.")


def participant_of(context: Context) -> Participant:
    if _STATE not in context.state.config_records:
        raise RuntimeError("this node missed the roll call, so it has no plan.")
    state = context.state.config_records[_STATE]
    return _load(str(state["plan"]), str(state["folder"]), str(state["run"]))


@functools.lru_cache(maxsize=16)
def _load(plan: str, folder: str, run_id: str) -> Participant:
    return Participant(ClientPlan.load(Path(plan)), RunFolder(Path(folder)))
