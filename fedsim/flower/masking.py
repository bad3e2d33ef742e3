"""A client's side of secure aggregation: Flower's secaggplus_mod around a Message API reply."""

import json
from typing import cast

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Parameters, Status

from fedsim.base.errors import Refusal
from fedsim.flower.arrays import as_bytes, only_arrays, to_array, view, view_of
from fedsim.flower.header import Header
from fedsim.flower.mods import Next
from fedsim.flower.private import (
    RECORD_KEY_CONFIGS,
    RECORD_KEY_STATE,
    fitres_to_recorddict,
    recorddict_to_fitins,
    secaggplus_constants,
)

# The protocol's arrays have no names, so these travel in its config under this key.
NAMES = "fedsim-names"
HEADER = "fedsim-header"
_MASKED = "fedsim-masked"


def answer_masked(message: Message, context: Context, train: Next) -> Message:
    """Take part in one of the protocol's four stages. `train` runs in the third, and raises if it fails."""
    if RECORD_KEY_CONFIGS not in message.content.config_records:
        raise Refusal("the server asked for its update without secure aggregation.")

    as_bytes(message.content)

    def fit(message: Message, context: Context) -> Message:
        agreed = context.state.config_records[RECORD_KEY_STATE]
        if cast(int, agreed["sample_num"]) < 2:
            raise Refusal("it is alone in the round, so the sum would be its own update.")
        sent = _name_arrays(message)
        result = _as_fit_result(train(message, context), sent, cast(float, agreed["clipping_range"]))
        if result.num_examples > cast(float, agreed["max_weight"]):
            raise Refusal(
                "its number of examples is larger than the server allowed for, and the sum could overflow."
            )
        return Message(fitres_to_recorddict(result, keep_input=False), reply_to=message)

    return _chunked(secaggplus_mod(message, context, fit), context)


def _chunked(reply: Message, context: Context) -> Message:
    """Flower puts the masked update among settings, which must fit one message. Arrays go in chunks."""
    said, modulus = (
        reply.content.config_records[RECORD_KEY_CONFIGS],
        context.state[RECORD_KEY_STATE]["mod_range"],
    )
    if vectors := cast(list[bytes], said.pop(secaggplus_constants.Key.MASKED_PARAMETERS, [])):
        arrays = reply.content[_MASKED] = ArrayRecord()
        for index in range(len(vectors)):
            masked = view_of(vectors.pop(0))
            # Sums of 32-bit numbers wrap around just as this modulus does.
            arrays[str(index)] = to_array(masked.to(torch.uint32) if modulus == 1 << 32 else masked)
    return reply


def as_flower_sent_it(reply: Message) -> Message:
    if arrays := cast(ArrayRecord | None, reply.content.pop(_MASKED, None)):
        vectors = [arrays[str(index)].data for index in range(len(arrays))]
        reply.content.config_records[RECORD_KEY_CONFIGS][secaggplus_constants.Key.MASKED_PARAMETERS] = vectors
    return reply


def _name_arrays(message: Message) -> ArrayRecord:
    """Give the message the content that it would have had without secure aggregation."""
    instruction = recorddict_to_fitins(message.content, keep_input=True)
    config, arrays = dict(instruction.config), ArrayRecord()
    for name, data in zip(json.loads(str(config.pop(NAMES))), instruction.parameters.tensors, strict=True):
        values = view_of(data).numpy()
        arrays[name] = Array(dtype=str(values.dtype), shape=values.shape, stype="numpy.ndarray", data=data)
    message.content = RecordDict({"arrays": arrays, "config": ConfigRecord(dict(config))})
    return ArrayRecord(dict(arrays))


def _as_fit_result(reply: Message, sent: ArrayRecord, limit: float) -> FitRes:
    header, arrays, tensors = Header.read(reply), only_arrays(reply)[1], []
    for name in sent:
        # Flower adds the range to each entry before it rounds, which in float32 would wipe small ones out.
        update = view(arrays.pop(name)).to(torch.float64, copy=True)
        if header.training.upload == "weights":
            update -= view(sent[name]).float()
        if max(float(update.max()), -float(update.min())) > limit:
            raise Refusal(
                f"an entry of {name} lies outside ±{limit:g} and would be cut off. "
                "Raise secure_aggregation's clipping_range."
            )
        tensors.append(to_array(update).data)
    header = header.model_copy(update={"bytes_sent": sum(map(len, tensors))})
    parameters = Parameters(tensors, "numpy.ndarray")
    examples = cast(int, reply.content.metric_records["metrics"]["num-examples"])
    return FitRes(Status(Code.OK, ""), parameters, examples, {HEADER: header.model_dump_json()})
