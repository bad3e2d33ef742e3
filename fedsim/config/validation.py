"""Turning pydantic's complaints into one message that says what to change."""

import typing
from collections.abc import Iterator, Sequence
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fedsim.base.errors import InputError, suggest

Model = TypeVar("Model", bound=BaseModel)


def validate(model: type[Model], values: object, where: str = "") -> Model:
    """Build `model`, or report every fault at once. `where` names the values in the message."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        faults = dict.fromkeys(_describe(model, fault) for fault in error.errors())
        raise InputError("\n".join(f"{where}: {fault}" if where else fault for fault in faults)) from None


def _describe(model: type[BaseModel], fault: ErrorDetails) -> str:
    key, given = ".".join(map(str, fault["loc"])), fault["input"]
    if fault["type"] == "extra_forbidden":
        return f"Unknown key '{key}'. {suggest(str(fault['loc'][-1]), _keys_at(model, fault['loc'][:-1]))}"
    if fault["type"] == "missing":
        return f"'{key}' is missing."
    if fault["type"] == "value_error":
        reason = fault["msg"].removeprefix("Value error, ")
        return f"{key}: {reason}" if key else reason
    wanted = "Input should be a mapping of keys to values" if fault["type"] == "model_type" else fault["msg"]
    wanted = wanted.replace("a valid tuple", "a list").replace("Input", "it", 1)
    return f"{key or 'The value'} cannot be {repr(given)[:80]}: {wanted[0].lower()}{wanted[1:]}."


def _keys_at(model: type[BaseModel], location: Sequence[int | str]) -> list[str]:
    for part in location:
        # Other parts are list positions and clients' names, which do not change the model.
        if part in model.model_fields:
            model = next(_models_in(model.model_fields[str(part)].annotation), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)
