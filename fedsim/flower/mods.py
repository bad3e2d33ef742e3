"""A plain Flower mod inside fedsim's client round, and a Defense as a mod in any other Flower app."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, MetricRecord, RecordDict

from fedsim.base.errors import Refusal
from fedsim.base.seeds import Secret
from fedsim.base.tensors import Tensors
from fedsim.client.round import Reply, Train, Wrapper
from fedsim.defense.base import Defense, Masking, Tuning, changes_training, overrides
from fedsim.defense.faults import Shapes
from fedsim.defense.hooks import collect_states, load_states, protect_reply
from fedsim.defense.loading import Mod
from fedsim.flower.arrays import as_bytes, only_arrays, to_record, views

Next = Callable[[Message, Context], Message]
_SHAPES, _STATE = "fedsim-shapes", "fedsim-state"
_EXAMPLES = "num-examples"


class Exchange:
    """One message and its reply, as the plain mods have left them so far."""

    def __init__(self, message: Message, context: Context) -> None:
        self._message, self._context = message, context
        # The reply's records other than its arrays.
        self._records = RecordDict({"metrics": MetricRecord()})

    def as_message(self, reply: Reply, message: Message) -> Message:
        """The reply as a Flower message. `reply.tensors` is left empty."""
        self._records.metric_records["metrics"][_EXAMPLES] = reply.examples
        return Message(RecordDict({"arrays": to_record(reply.tensors), **self._records}), reply_to=message)

    def adapt(self, mod: Mod) -> Wrapper:
        def wrapper(weights: Tensors, train: Train) -> Reply:
            inner: list[Reply] = []

            def call_next(message: Message, context: Context) -> Message:
                self._message, self._context = message, context
                inner.append(train(views(only_arrays(message)[1])))
                return self.as_message(inner[-1], message)

            # A Ray actor is handed views of the object store, and a mod may count on bytes.
            as_bytes(self._message.content)
            answer = mod(self._message, self._context, call_next)
            if not isinstance(answer, Message):
                raise Refusal(f"it returned {type(answer).__name__}, not a Message.")
            if answer.has_error():
                raise RuntimeError(f"the mod answered with an error: {answer.error.reason}")
            if not inner:
                raise Refusal("it answered without letting the client train.")
            key, arrays = only_arrays(answer)
            self._records = RecordDict({name: each for name, each in answer.content.items() if name != key})
            examples = cast(int, self._records.metric_records["metrics"][_EXAMPLES])
            return replace(inner[-1], tensors=views(arrays), examples=examples)

        return wrapper


def run_defense(defense: Defense, message: Message, context: Context, call_next: Next) -> Message:
    """Replies are taken to be weights. The defense's state lies in the node's `context.state`."""
    if message.metadata.message_type.partition(".")[0] != MessageType.TRAIN:
        return call_next(message, context)
    name = type(defense).__name__
    if changes_training(defense) or isinstance(defense, Tuning):
        raise RuntimeError(
            f"{name} changes training, which a mod cannot do. List it under `defenses` in a config, and "
            "train with fedsim.client_round(message, context, config). See docs/deploy.md."
        )
    if isinstance(defense, Masking):
        raise RuntimeError(
            f"{name} needs fedsim.serve and fedsim.client_round. Or use Flower's secaggplus_mod."
        )
    state_key = f"{_STATE} {defense!r}"
    if has_state := overrides(defense, "state_dict"):
        # A copy, since simulated nodes share one object.
        defense = defense.model_copy(deep=True)
        stored = views(context.state.array_records.get(state_key, {}))
        load_states([(name, defense)], {key: tensor.clone() for key, tensor in stored.items()})
    weights = views(only_arrays(message)[1])
    if overrides(defense, "admit"):
        defense.admit(weights, _first_shapes(weights, context))
    reply = call_next(message, context)
    if reply.has_error():
        return reply
    if overrides(defense, "protect"):
        key, tensors = only_arrays(reply)[0], views(only_arrays(reply)[1])
        # Emptied first, so that each array is freed once it is used.
        reply.content[key] = ArrayRecord()
        reply.content[key] = to_record(
            protect_reply(defense, tensors, weights, Secret(secrets.randbits(256)))
        )
    if has_state:
        context.state[state_key] = to_record(collect_states([(name, defense)]))
    return reply


def _first_shapes(weights: Tensors, context: Context) -> Shapes:
    """The first model that a node is sent counts as the agreed one."""
    if _SHAPES not in context.state:
        context.state[_SHAPES] = ConfigRecord({name: list(tensor.shape) for name, tensor in weights.items()})
    return {name: tuple(cast(list[int], shape)) for name, shape in context.state[_SHAPES].items()}
