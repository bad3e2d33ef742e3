"""What a redacted copy keeps: numbers, and whatever else is marked on its field."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeVar, cast

from pydantic import BaseModel, ConfigDict

# From a client's name to the name that may be shown.
Aliases = Mapping[str, str]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Redact:
    """Marks a field, in `Annotated`, with what becomes of its value."""

    shown: Callable[[Any, Aliases], Any]


class Redactable(BaseModel):
    """A field that a redacted copy withholds needs a default, which then stands in for it."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def redacted(self, aliases: Aliases) -> Self:
        kept = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            rule = next((each for each in field.metadata if isinstance(each, Redact)), None)
            if rule and value is not None:
                kept[name] = rule.shown(value, aliases)
            elif isinstance(value, int | float | None | Redactable):
                kept[name] = _copy(value, aliases)
        return cast(Self, type(self).model_construct(**kept))


def _copy(value: object, aliases: Aliases) -> object:
    if isinstance(value, Redactable):
        return value.redacted(aliases)
    if isinstance(value, dict):
        return {key: _copy(each, aliases) for key, each in value.items()}
    return [_copy(each, aliases) for each in value] if isinstance(value, list) else value


def numbers_of(fields: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in fields.items() if isinstance(value, int | float | None)}


# A value that never quotes the data. Models inside it are redacted by their own fields.
Public = Annotated[Value, Redact(_copy)]
ClientName = Annotated[str, Redact(lambda name, aliases: aliases[name])]
ClientNames = Annotated[list[str], Redact(lambda names, aliases: [aliases[name] for name in names])]
ByClient = Annotated[
    dict[str, Value],
    Redact(lambda table, aliases: {aliases[name]: _copy(each, aliases) for name, each in table.items()}),
]
