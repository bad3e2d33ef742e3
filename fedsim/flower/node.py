"""How a node finds its own plan, at the roll call that opens a run."""

import functools
from pathlib import Path

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict

from fedsim.base.errors import Refusal
from fedsim.client.failures import report_failure
from fedsim.client.participant import Participant
from fedsim.flower.private import ErrorCode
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
        context.state[_STATE] = ConfigRecord(
            {"plan": str(plan), "folder": str(folder.path), "run": str(model.run_id)}
        )
        client_plan = participant_of(context).plan if plan.exists() else None
    except Exception as error:
        return failure_reply(message, context, error, "planning")
    context.state.config_records[_STATE]["client"] = name = client_plan.name if client_plan else ""
    answer = ConfigRecord({"client": name, "examples": (client_plan and client_plan.examples) or 0})
    answer["fixed-seed"] = bool(client_plan and client_plan.fixed_seed)
    return Message(RecordDict({ROLL_CALL: answer}), reply_to=message)


def _locate(context: Context, offered: RunFolder, model: ModelPlan) -> tuple[RunFolder, Path]:
    """A SuperNode goes by its own --node-config alone, whatever the server offers."""
    node_config = {key: str(value) for key, value in context.node_config.items()}
    if "plan" in node_config:
        return RunFolder(Path(node_config["out"])), Path(node_config["plan"])
    if {"config", "client", "out"} <= node_config.keys():
        from fedsim.planning.hosts import prepare_node

        folder = prepare_node(
            Path(node_config["config"]), node_config["client"], Path(node_config["out"]), model
        )
        return folder, folder.client_plan(0)
    if node_config.keys() != {"partition-id", "num-partitions"}:
        raise Refusal("""its SuperNode needs --node-config 'config="FILE" client="NAME" out="DIR"'.""")
    return offered, offered.client_plan(int(node_config["partition-id"]))


def failure_reply(message: Message, context: Context, error: BaseException, stage: str) -> Message:
    """The log lies in the node's own `out`, or for a simulated node in the run's folder."""
    state = context.state.config_records.get(_STATE, ConfigRecord())
    folder = RunFolder(Path(str(context.node_config.get("out") or state.get("folder", ""))).absolute())
    reason = report_failure(error, stage, str(state.get("client") or context.node_id), folder.client_log)
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def participant_of(context: Context) -> Participant:
    if _STATE not in context.state.config_records:
        raise Refusal("this node missed the roll call, so it has no plan.")
    state = context.state.config_records[_STATE]
    return _load(str(state["plan"]), str(state["folder"]), str(state["run"]))


@functools.lru_cache(maxsize=16)
def _load(plan: str, folder: str, run_id: str) -> Participant:
    return Participant(ClientPlan.load(Path(plan)), RunFolder(Path(folder)))
