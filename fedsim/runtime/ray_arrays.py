"""Flower's arrays through Ray's object store, with as few copies as possible."""

from collections.abc import Callable
from typing import cast

import numpy as np
from flwr.app import Array, Context, Message

from fedsim.attack.cleanup import trim_heap
from fedsim.flower.arrays import as_bytes

# For less, getting the memory again would cost more than it is worth.
_LARGE_MESSAGE_BYTES = 200 << 20
_Parts = tuple[str, tuple[int, ...], str, np.ndarray]


def send_arrays_out_of_band(read_in_place: bool = False) -> None:
    """Ray copies a NumPy array straight into the store. Bytes it would first pickle, all in one block.

    With `read_in_place`, the receiver gets a memoryview of the store in place of an array's bytes.
    """
    import ray

    ray.util.register_serializer(Array, serializer=_parts, deserializer=_viewed if read_in_place else _copied)


def answer(app: Callable[[Message, Context], Message], message: Message, context: Context) -> Message:
    """`app` in an actor, which sends its reply in the same way."""
    send_arrays_out_of_band()
    as_bytes(context.state)
    size = sum(record.count_bytes() for record in message.content.array_records.values())
    reply = app(message, context)
    if size > _LARGE_MESSAGE_BYTES:
        # The actor may now be idle while the server aggregates, which is when a run holds most.
        trim_heap()
    return reply


def _parts(array: Array) -> _Parts:
    return array.dtype, array.shape, array.stype, np.frombuffer(array.data, np.uint8)


def _copied(parts: _Parts) -> Array:
    dtype, shape, stype, data = parts
    return Array(dtype=dtype, shape=shape, stype=stype, data=data.tobytes())


def _viewed(parts: _Parts) -> Array:
    dtype, shape, stype, data = parts
    array = Array(dtype=dtype, shape=shape, stype=stype, data=b"")
    array.data = cast(bytes, data.data)
    return array
