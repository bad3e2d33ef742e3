"""The functions of fedsim's ClientApp."""

import random
from typing import cast

from flwr.app import Context, Message, MetricRecord, RecordDict

from fedsim.base.errors import RunError
from fedsim.base.plugins import short_name
from fedsim.base.seeds import derive_seed, seeded, seeded_numpy
from fedsim.client.replay import answer_once
from fedsim.defense.base import Client, Masking, configure_training, overrides
from fedsim.defense.loading import Mod, load_defense
from fedsim.flower.arrays import only_arrays, to_record, views
from fedsim.flower.header import Header
from fedsim.flower.masking import answer_masked
from fedsim.flower.mods import Exchange, Next, Withheld, current_exchange, run_chain
from fedsim.flower.node import participant_of, refusal


def _round_number(message: Message) -> int:
    return cast(int, message.content["config"]["server-round"])


def defenses_mod(message: Message, context: Context, call_next: Next) -> Message:
    """Run this node's own defenses around training, and state on the reply which ran."""
    entries = participant_of(context).plan.defenses
    # Built anew for each message: a process serves many clients, and none may see another's state.
    mods: list[tuple[str, Mod]] = [(short_name(entry.name), load_defense(entry)) for entry in entries]

    def defended(message: Message, context: Context) -> Message:
        return _train_defended(mods, message, context, call_next)

    masked = any(isinstance(mod, Masking) for _, mod in mods)
    try:
        return answer_masked(message, context, defended) if masked else defended(message, context)
    except (Withheld, RunError, OSError) as reason:
        return refusal(message, context, str(reason))


def _train_defended(mods: list[tuple[str, Mod]], message: Message, context: Context, train: Next) -> Message:
    participant, round_number = participant_of(context), _round_number(message)
    plan, client = participant.plan, participant.in_round(round_number)

    def answer(client: Client, draw: int) -> Message:
        seed = derive_seed(participant.seed_of(draw), "mods", round_number)
        exchange = Exchange(plan.training, seed, client, participant.agreed_shapes, draw)
        # Plain mods, Flower's among them, draw from the global generators.
        random.seed(seed)
        with seeded(seed), seeded_numpy(seed):
            reply = run_chain(mods, exchange, message, context, train)
        if reply.has_error():
            raise Withheld(reply.error.reason)
        size = sum(map(len, _array_bytes(reply)))
        header = Header(client=plan.name, training=exchange.training, defenses=plan.defenses, bytes_sent=size)
        header.attach(reply)
        return reply

    if not any(overrides(mod, "configure") for _, mod in mods):
        return answer(client, 0)
    names, config = list(only_arrays(message)[1]), sorted(message.content["config"].items())
    asked = repr([derive_seed(participant.seed, "mods", round_number), names, config])
    return answer_once(client, [asked.encode(), *_array_bytes(message)], answer, _array_bytes)


def _array_bytes(message: Message) -> list[bytes]:
    return [array.data for array in only_arrays(message)[1].values()]


def train(message: Message, context: Context) -> Message:
    exchange = current_exchange.get()
    if exchange is None:
        raise RuntimeError("train must be registered with mods=[defenses_mod], or no defense would run.")
    asked = exchange.training.replace(proximal_mu=message.content["config"].get("proximal-mu", 0.0))
    exchange.training = configure_training(exchange.entered, asked, exchange.client)
    participant, weights = participant_of(context), views(only_arrays(message)[1])
    twin = exchange.client.detached()
    update = participant.train(weights, exchange.training, _round_number(message), exchange.draw)
    if participant.plan.gradient_canaries:
        participant.train_canaries(configure_training(exchange.entered, asked, twin), twin)
    # A count that is fixed before the run: a loss or a token count would be a leak that no defense covers.
    metrics = MetricRecord({"num-examples": participant.plan.examples or exchange.training.batch_size})
    return Message(RecordDict({"arrays": to_record(update), "metrics": metrics}), reply_to=message)


def evaluate(message: Message, context: Context) -> Message:
    try:
        tallies = participant_of(context).evaluate(views(only_arrays(message)[1]))
    except Exception as error:
        return refusal(message, context, f"evaluation raised {type(error).__name__}: {error}")
    metrics = MetricRecord({part: list(tally) for part, tally in tallies.items()})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
