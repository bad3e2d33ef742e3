"""The functions of fedsim's ClientApp: between Flower's messages and the client round."""

from collections.abc import Sequence
from functools import partial
from typing import cast

from flwr.app import Context, Message, MetricRecord, RecordDict

from fedsim.base.seeds import derive_seed
from fedsim.client.replay import answer_once
from fedsim.client.round import Reply
from fedsim.defense.base import Masking, overrides
from fedsim.defense.stacking import Listed, load_stack
from fedsim.flower.arrays import only_arrays, views
from fedsim.flower.header import Header
from fedsim.flower.masking import answer_masked
from fedsim.flower.mods import Exchange
from fedsim.flower.node import failure_reply, participant_of


def train(message: Message, context: Context) -> Message:
    """Answer under this node's own defenses, and state on the reply which ran."""
    try:
        # Built anew for each message: a process serves many clients, and none may see another's state.
        stack = load_stack(participant_of(context).plan.defenses)
        if any(isinstance(listed.mod, Masking) for listed in stack):
            return answer_masked(message, context, partial(_train, stack))
        return _train(stack, message, context)
    except (Exception, SystemExit) as error:
        return failure_reply(message, context, error, "training")


def _train(stack: Sequence[Listed], message: Message, context: Context) -> Message:
    participant, exchange = participant_of(context), Exchange(message, context)
    plan, config, arrays = participant.plan, message.content["config"], only_arrays(message)[1]
    round_number, proximal_mu = cast(int, config["server-round"]), cast(float, config.get("proximal-mu", 0.0))

    def answer(draw: int) -> Reply:
        return participant.answer(views(arrays), stack, round_number, proximal_mu, draw, exchange.adapt)

    # Only `configure` is given the client, whose memory holds the account.
    if any(overrides(listed.mod, "configure") for listed in stack):
        asked = repr(
            [derive_seed(participant.seed, "mods", round_number), list(arrays), sorted(config.items())]
        )
        request = [asked.encode(), *(array.data for array in arrays.values())]
        kept = participant.folder.kept_replies / f"{plan.name}.safetensors"
        answered = answer_once(participant.in_round(round_number), request, kept, answer)
    else:
        answered = answer(0)
    reply = exchange.as_message(answered, message)
    size = sum(len(array.data) for array in only_arrays(reply)[1].values())
    Header(client=plan.name, training=answered.training, defenses=plan.defenses, bytes_sent=size).attach(
        reply
    )
    return reply


def evaluate(message: Message, context: Context) -> Message:
    try:
        round_number = cast(int, message.content["config"]["server-round"])
        totals = participant_of(context).evaluate(views(only_arrays(message)[1]), round_number)
    except Exception as error:
        return failure_reply(message, context, error, "evaluation")
    metrics = MetricRecord({part: list(counts) for part, counts in totals.items()})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
