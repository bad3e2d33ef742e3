"""One client's entry in the config: where its records are, and how to read them."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedsim.base.errors import suggest
from fedsim.base.options import Options
from fedsim.data.limits import MAX_CANARIES, MAX_CLIENTS
from fedsim.data.patterns import READY_PATTERNS

BUILTIN_PREFIX = "builtin:"
HUB_PREFIX = "hf:"


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _as_string(value: object) -> object:
    return str(value) if type(value) in (int, float) else value


# A name, a dotted path into JSON, or a position counted from 1.
Column = Annotated[str, BeforeValidator(_as_string), Field(min_length=1)]
Columns = Annotated[list[Column], BeforeValidator(_as_list)]
# What the offsets of a span count.
Unit = Literal["characters", "utf-16", "utf-8"]


class SpanFields(Options):
    """How one span is written, where the usual names do not apply."""

    start: str | None = None
    end: str | None = None
    type: str | None = None
    mention: str | None = None
    inclusive: bool | None = None
    unit: Unit | None = None
    # How many a line break counts for, whether the text has LF or CRLF.
    line_break: Literal[1, 2] | None = None


class Sensitive(Options):
    """What counts as a secret, beyond the file's own entities."""

    columns: Columns = Field(default_factory=list)
    patterns: Annotated[list[str], BeforeValidator(_as_list)] = Field(default_factory=list)
    regex: dict[str, str] = Field(default_factory=dict)
    canaries: int = Field(0, ge=0, le=MAX_CANARIES)

    @field_validator("patterns")
    @classmethod
    def _are_ready_made(cls, names: list[str]) -> list[str]:
        for name in names:
            if name not in READY_PATTERNS:
                raise ValueError(
                    f"there is no ready pattern '{name}'. {suggest(name, READY_PATTERNS)} "
                    "Your own go under `regex`, as {TYPE: expression}."
                )
        return names

    @field_validator("regex")
    @classmethod
    def _compile(cls, expressions: dict[str, str]) -> dict[str, str]:
        for name, expression in expressions.items():
            try:
                re.compile(expression)
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"'{name}' is not a regular expression: {error}") from None
        return expressions


class Partition(Options):
    """One source as several clients: one for each value of a column, or a number of them."""

    by: Column | None = None
    clients: int | None = Field(None, ge=1, le=MAX_CLIENTS)
    # Dirichlet concentration: the lower, the more each label gathers in a few clients.
    alpha: float | None = Field(None, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _from_count(cls, value: object) -> object:
        return {"clients": value} if type(value) is int else value

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if (self.by is None) == (self.clients is None):
            raise ValueError("give either `by` (a column) or `clients` (a number)")
        if self.alpha is not None and self.clients is None:
            raise ValueError("`alpha` goes with `clients`, not with `by`")
        return self


class DataSource(Options):
    """Everything but `path` is found from the content when it is left out."""

    path: str = Field(min_length=1)
    format: Literal["table", "lines", "conll", "json"] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    # Whether the table has a header, or the line that it is on.
    header: bool | Annotated[int, Field(ge=1)] | None = None
    # A workbook's sheet, or a split of a Hugging Face data set.
    part: Column | None = None
    # Two columns make a pair.
    text: Column | tuple[Column, Column] | None = None
    label: Column | Literal[False] | None = None
    default_label: Column | None = None
    # Whose each record is. None: a document, or else a text, is a person.
    person: Column | None = None
    entities: Columns | None = None
    span: SpanFields = SpanFields()
    # What the tags 0, 1, 2... stand for, where a file gives them as numbers.
    tag_names: list[str] | None = None
    skip_bad_records: bool = False
    sensitive: Sensitive = Sensitive()
    partition: Partition | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: object) -> object:
        if isinstance(value, str | Path):
            return {"path": str(value)}
        if isinstance(value, dict) and isinstance(value.get("path"), Path):
            return {**value, "path": str(value["path"])}
        return value

    @field_validator("text", mode="before")
    @classmethod
    def _is_one_or_two(cls, text: object) -> object:
        if isinstance(text, list | tuple) and not 0 < len(set(map(str, text))) == len(text) <= 2:
            raise ValueError("give one column, or the two of a pair, as in [premise, hypothesis]")
        return text[0] if isinstance(text, list | tuple) and len(text) == 1 else text

    @field_validator("delimiter")
    @classmethod
    def _is_one_character(cls, delimiter: str | None) -> str | None:
        if delimiter in ("tab", "\\t"):
            return "\t"
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError("give one character, such as ';', or the word tab")
        return delimiter

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.text,) if isinstance(self.text, str) else self.text or ()

    @property
    def named_columns(self) -> list[str]:
        by = self.partition.by if self.partition else None
        named = [*self.texts, self.label, self.person, *(self.entities or ()), *self.sensitive.columns, by]
        return [name for name in named if name]

    @property
    def is_builtin(self) -> bool:
        return self.path.startswith(BUILTIN_PREFIX)

    @property
    def is_on_hub(self) -> bool:
        return self.path.startswith(HUB_PREFIX)

    def relative_to(self, folder: Path) -> Self:
        """The same source with a local path made absolute, taking `folder` as the starting point."""
        if self.is_builtin or self.is_on_hub:
            return self
        return self.model_copy(update={"path": str((folder / local_path(self.path)).absolute())})


def local_path(path: str) -> Path:
    """The path with `~` expanded, unless it names no user, as Office's `~$cases.xlsx` does not."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        return Path(path)
