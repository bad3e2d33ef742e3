"""Between torch tensors and Flower's ArrayRecord, with as few copies as possible."""

import io
import warnings
from collections.abc import Mapping

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Message, RecordDict

from fedsim.base.tensors import Tensors

# NumPy refuses a longer one.
_LONGEST_HEADER = 10_010


def to_array(tensor: torch.Tensor) -> Array:
    """The bytes of `Array(tensor)`, in one copy where Flower makes three."""
    values = tensor.detach().cpu().contiguous().numpy()
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(values))
    data = b"".join([header.getvalue(), values.reshape(-1).data])
    return Array(dtype=str(values.dtype), shape=tuple(values.shape), stype="numpy.ndarray", data=data)


def to_record(tensors: Tensors) -> ArrayRecord:
    """Empties `tensors` as it goes, so that an update is never held twice."""
    return ArrayRecord({name: to_array(tensors.pop(name)) for name in list(tensors)})


def view(array: Array) -> torch.Tensor:
    """The array's own bytes as a tensor. It must not be written to."""
    stream = io.BytesIO(array.data[:_LONGEST_HEADER])
    if np.lib.format.read_magic(stream) != (1, 0):
        return torch.from_numpy(array.numpy())
    shape, column_major, dtype = np.lib.format.read_array_header_1_0(stream)
    values = np.frombuffer(array.data, dtype, offset=stream.tell())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(values.reshape(shape, order="F" if column_major else "C"))


def view_of(data: bytes) -> torch.Tensor:
    """As `view`, for the legacy API's arrays, which are bare bytes."""
    return view(Array(dtype="", shape=(), stype="numpy.ndarray", data=data))


def views(record: Mapping[str, Array]) -> Tensors:
    return {name: view(array) for name, array in record.items()}


def as_bytes(records: RecordDict) -> None:
    """Give each array bytes of its own, where it has a memoryview."""
    for record in records.array_records.values():
        for array in record.values():
            array.data = bytes(array.data)


def only_arrays(message: Message) -> tuple[str, ArrayRecord]:
    """The key and the value of a message's one ArrayRecord."""
    records = message.content.array_records
    if len(records) != 1:
        raise ValueError(f"the message holds {len(records)} ArrayRecords where one was expected.")
    return next(iter(records.items()))
