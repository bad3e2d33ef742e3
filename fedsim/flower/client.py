"""The functions of fedsim's ClientApp."""

import functools
import random
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict

from fedsim.defense.base import configure_training
from fedsim.defense.loading import Mod, load_defense
from fedsim.flower.arrays import only_arrays, to_record, views
from fedsim.flower.header import Header
from fedsim.flower.mods import Exchange, Next, current_exchange, error_reply, run_chain
from fedsim.plugins import short_name
from fedsim.runtime.environment import active_run_folder
from fedsim.seeds import derive_seed, seeded
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan
from fedsim.training.participant import Participant


@functools.lru_cache(maxsize=16)
def _load_participant(folder: RunFolder, index: int) -> Participant:
    return Participant(ClientPlan.load(folder.client_plan(index)), folder)


def _participant(context: Context) -> Participant:
    return _load_participant(active_run_folder(), int(context.node_config["partition-id"]))


def _round_number(message: Message) -> int:
    return cast(int, message.content["config"]["server-round"])


def defenses_mod(message: Message, context: Context, call_next: Next) -> Message:
    """Run this node's own defenses around training, and state on the reply which ran."""
    participant = _participant(context)
    plan = participant.plan
    # Built anew for each message: a process serves many clients, and none may see another's state.
    mods: list[tuple[str, Mod]] = [(short_name(entry.name), load_defense(entry)) for entry in plan.defenses]
    exchange = Exchange(plan.training, derive_seed(participant.seed, "mods", _round_number(message)))
    # Plain mods, Flower's among them, draw from the global generators.
    random.seed(exchange.seed)
    np.random.seed(divmod(exchange.seed, 2**32))
    with seeded(exchange.seed):
        reply = run_chain(mods, exchange, message, context, call_next)
    if reply.has_error():
        return error_reply(message, f"Client '{plan.name}' sent nothing, because {reply.error.reason}")
    Header(
        client=plan.name,
        training=exchange.training,
        defenses=plan.defenses,
        bytes_sent=sum(len(array.data) for array in only_arrays(reply)[1].values()),
    ).attach(reply)
    return reply


def train(message: Message, context: Context) -> Message:
    exchange = current_exchange.get()
    if exchange is None:
        raise RuntimeError("train must be registered with mods=[defenses_mod], or no defense would run.")
    participant, round_number = _participant(context), _round_number(message)
    asked = exchange.training.replace(proximal_mu=message.content["config"].get("proximal-mu", 0.0))
    exchange.training = configure_training(exchange.entered, asked, participant.in_round(round_number))
    update = participant.train(views(only_arrays(message)[1]), exchange.training, round_number)
    # The nominal size alone: a loss or a token count would be a leak that no defense covers.
    metrics = MetricRecord({"num-examples": exchange.training.batch_size})
    return Message(RecordDict({"arrays": to_record(update), "metrics": metrics}), reply_to=message)


def evaluate(message: Message, context: Context) -> Message:
    participant = _participant(context)
    tallies = participant.evaluate(views(only_arrays(message)[1]))
    metrics = MetricRecord({part: list(tally) for part, tally in tallies.items()})
    sender = ConfigRecord({"client": participant.plan.name})
    return Message(RecordDict({"metrics": metrics, "sender": sender}), reply_to=message)
