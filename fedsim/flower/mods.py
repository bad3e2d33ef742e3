"""Running defenses as Flower mods, so that none can fail quietly."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import cast

import torch
from flwr.app import (
    DEFAULT_TTL,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MessageType,
    Metadata,
    RecordDict,
)
from flwr.client.mod import make_ffn

from fedsim.base.seeds import Secret, derive_seed, torch_generator
from fedsim.base.tensors import Tensors
from fedsim.defense.base import Client, Defense, DefenseError, Masking, overrides
from fedsim.defense.faults import update_fault
from fedsim.defense.loading import Mod
from fedsim.flower.arrays import only_arrays, to_record, view, views
from fedsim.flower.private import ErrorCode
from fedsim.training.settings import Training

Next = Callable[[Message, Context], Message]
_SHAPES = "fedsim-shapes"


@dataclass
class Exchange:
    """What the mods and the train function share while a client answers one message."""

    training: Training
    seed: int
    client: Client = field(default_factory=lambda: Client("client", 0))
    # The shapes of the model that the federation agreed on.
    agreed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # Above 0 where a repeated round must not use the batches and noise of an earlier answer.
    draw: int = 0
    # The mods that the message has passed on its way in, innermost first.
    entered: list[tuple[str, Mod]] = field(default_factory=list)
    # The mods that the reply has passed on its way out.
    finished: list[str] = field(default_factory=list)


current_exchange: ContextVar[Exchange | None] = ContextVar("fedsim_exchange", default=None)


class Withheld(Exception):
    """Why a client sends no update."""


def error_reply(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def run_chain(
    mods: Sequence[tuple[str, Mod]], exchange: Exchange, message: Message, context: Context, train: Next
) -> Message:
    """Train under the named mods. The first one listed is the first to touch the update."""

    def checked_train(message: Message, context: Context) -> Message:
        try:
            reply = train(message, context)
            if reply.has_content() and (fault := _reply_fault(message, reply)):
                raise ValueError(f"{fault} A lower learning rate may help.")
        except DefenseError as error:
            return error_reply(message, str(error))
        except Exception as error:
            return error_reply(message, f"training raised {type(error).__name__}: {error}")
        trained.append(True)
        return reply

    trained: list[bool] = []
    # Flower puts the first mod outermost, where it touches the reply last.
    chain = make_ffn(checked_train, [_guarded(name, mod, exchange, trained) for name, mod in reversed(mods)])
    token = current_exchange.set(exchange)
    try:
        return chain(message, context)
    finally:
        current_exchange.reset(token)


def _guarded(name: str, mod: Mod, exchange: Exchange, trained: list[bool]) -> Mod:
    """The mod, turned into an error reply with its name if it raises or spoils the update."""

    def guarded(message: Message, context: Context, call_next: Next) -> Message:
        inner_errors: list[Message] = []

        def watched(message: Message, context: Context) -> Message:
            reply = call_next(message, context)
            if reply.has_error():
                inner_errors.append(reply)
            return reply

        exchange.entered.insert(0, (name, mod))
        try:
            reply = mod(message, context, watched)
            if not isinstance(reply, Message):
                raise ValueError(f"it returned {type(reply).__name__}, not a Message.")
            if reply.has_error():
                raise ValueError(reply.error.reason)
            if not trained:
                raise ValueError("it answered without letting the client train.")
            if fault := _reply_fault(message, reply):
                raise ValueError(fault)
        except Exception as error:
            reply = error_reply(message, str(DefenseError(name, error)))
        exchange.finished.append(name)
        # The first failure is the cause, and no mod may hide it.
        return inner_errors[0] if inner_errors else reply

    return guarded


def _reply_fault(message: Message, reply: Message) -> str | None:
    shapes = {name: tuple(array.shape) for name, array in only_arrays(message)[1].items()}
    return update_fault(shapes, views(only_arrays(reply)[1]))


def run_defense(defense: Defense, message: Message, context: Context, call_next: Next) -> Message:
    """A Defense as a mod. In an app that is not fedsim's, replies are taken to be weights."""
    if message.metadata.message_type.partition(".")[0] != MessageType.TRAIN:
        return call_next(message, context)
    exchange = current_exchange.get()
    if exchange is None and (overrides(defense, "configure") or hasattr(defense, "prepare")):
        raise RuntimeError(f"{type(defense).__name__} changes training, which only fedsim's clients allow.")
    if exchange is None and isinstance(defense, Masking):
        raise RuntimeError(f"{type(defense).__name__} needs fedsim's server. Use Flower's secaggplus_mod.")
    if overrides(defense, "admit"):
        weights = views(only_arrays(message)[1])
        defense.admit(
            weights, exchange.agreed if exchange and exchange.agreed else _first_shapes(weights, context)
        )
    reply = call_next(message, context)
    if reply.has_error() or not overrides(defense, "protect"):
        return reply
    fresh = Secret(secrets.randbits(256))
    seed = derive_seed(exchange.seed, "mod", len(exchange.finished)) if exchange else fresh
    gradients = exchange and exchange.training.upload == "gradients"
    start = {} if gradients else views(only_arrays(message)[1])
    key, update = _take_update(reply, start)
    shapes = {name: tuple(tensor.shape) for name, tensor in update.items()}
    dtypes = {name: tensor.dtype for name, tensor in update.items()}
    with torch.no_grad():
        protected = defense.protect(update, torch_generator(seed))
    del update
    if fault := update_fault(shapes, protected):
        raise ValueError(fault)
    for name, dtype in dtypes.items():
        change = protected[name].to(dtype)
        protected[name] = change + start[name].to(dtype) if start else change
    reply.content[key] = to_record({name: protected.pop(name) for name in shapes})
    return reply


def _first_shapes(weights: Tensors, context: Context) -> dict[str, tuple[int, ...]]:
    """In someone else's app, the first model that a node is sent counts as the agreed one."""
    if _SHAPES not in context.state:
        context.state[_SHAPES] = ConfigRecord({name: list(tensor.shape) for name, tensor in weights.items()})
    return {name: tuple(cast(list[int], shape)) for name, shape in context.state[_SHAPES].items()}


def _take_update(reply: Message, start: Tensors) -> tuple[str, Tensors]:
    """Move the arrays out of the reply, one at a time, as tensors of their own less `start`."""
    key, arrays = only_arrays(reply)[0], dict(only_arrays(reply)[1])
    reply.content[key] = ArrayRecord()
    update = {}
    for name in list(arrays):
        tensor = view(arrays.pop(name))
        update[name] = tensor - start[name].to(tensor.dtype) if start else tensor.clone()
    return key, update


def train_message(content: RecordDict) -> Message:
    """A message as a node receives it, for calling a mod outside a federation."""
    metadata = Metadata(
        run_id=1,
        message_id="local",
        src_node_id=0,
        dst_node_id=1,
        reply_to_message_id="",
        group_id="",
        created_at=time.time(),
        ttl=DEFAULT_TTL,
        message_type=MessageType.TRAIN,
    )
    return Message(content, metadata=metadata)  # type: ignore[call-overload]


def passes_errors_on(mod: Mod) -> bool:
    message = train_message(RecordDict({"arrays": to_record({"weight": torch.ones(2)})}))
    token = current_exchange.set(Exchange(Training(), seed=0))
    try:
        reply = mod(message, Context(1, 1, {}, RecordDict(), {}), lambda sent, _: error_reply(sent, "probe"))
        return bool(reply.has_error() and reply.error.reason == "probe")
    except Exception:
        return False
    finally:
        current_exchange.reset(token)
