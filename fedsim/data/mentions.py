"""Finding entity mentions in whatever shape a tool wrote them.

Doccano, Label Studio, spaCy, Presidio and the Chinese benchmarks differ in nesting and in names, but
a mention always ends up as some of: a start, an end, a type and the quoted text. One walk finds them all.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fedsim.data import names
from fedsim.data.limits import MAX_NESTING
from fedsim.data.notes import BadRecord, excerpt, listed
from fedsim.data.source import SpanFields
from fedsim.data.values import Value, as_integer, as_name, is_blank

_POSITION = "(?:offset|pos|position|idx|index|char)?"
# For each part of a mention, patterns for the keys that play it, in order of preference.
_ROLES = {
    "start": f"(?:char|span|entity)?(?:start|begin){_POSITION} offsetstart from offset",
    "end": f"(?:char|span|entity)?(?:end|stop){_POSITION} offsetend to",
    "length": "length len",
    "ranges": "spans? offsets positions? pos range loc index indexes indices",
    "type": "entity(?:types?|group|label) labeltype labels? types? tag category class kind .+type 类型",
    "mention": "mention (?:span|entity|mention)(?:text|value|name) text value word surface quote entity name",
}
# Label Studio keeps a model's suggestions inside the annotation that corrects them.
_PREDICTIONS = ("prediction", "meta")
# Looked up by `_Keys`, where None stands for a key that the object lacks.
_Object = dict[str | None, Value]
_BRAT_ID = re.compile(r"T\d+")
_RANGE = re.compile(r"\s*(\d+)\s*[;:,-]\s*(\d+)\s*")


class Mention(NamedTuple):
    type: str | None
    start: int | None = None
    end: int | None = None
    quote: str | None = None


class _Keys(NamedTuple):
    """Which key of an object plays which part."""

    start: str | None
    end: str | None
    length: str | None
    ranges: str | None
    type: str | None
    mention: str | None


def _assign_keys(keys: tuple[str | None, ...], given: SpanFields) -> _Keys:
    free = {names.simple(str(key)): key for key in keys}
    chosen = {role: free.pop(names.simple(name), None) for role, name in given if name and role in _ROLES}
    for role, patterns in _ROLES.items():
        if role not in chosen:
            matches = (name for pattern in patterns.split() for name in free if re.fullmatch(pattern, name))
            found = next(matches, None)
            chosen[role] = free.pop(found) if found else None
    # In a Hugging Face pipeline's output, `entity` is the type and `word` the text.
    if chosen["type"] is None and "entity" in free:
        chosen["type"] = free["entity"]
    return _Keys(**chosen)


class _Context(NamedTuple):
    """What the enclosing objects and lists say about a value."""

    text: str
    takes_bare_values: bool
    # The keys above it, which are the type and the text in CLUENER's {type: {text: [[start, end]]}}.
    keys: tuple[str, ...] = ()
    # The type of an object around it, as with Dataturks' `points`.
    type: str | None = None
    is_in_list: bool = False
    depth: int = 0

    @property
    def implied_type(self) -> str | None:
        return self.type or (as_name(self.keys[-1]) if self.keys else None)


class MentionFinder:
    def __init__(self, fields: SpanFields) -> None:
        self._fields = fields
        self._keys: dict[tuple[str | None, ...], _Keys] = {}

    def find(self, value: Value, text: str, takes_bare_values: bool = False) -> list[Mention]:
        """`takes_bare_values` lets a plain string, or `{type: string}`, count as a mention."""
        return list(self._walk(value, _Context(text, takes_bare_values)))

    def _walk(self, value: Value, context: _Context) -> Iterator[Mention]:
        if context.depth > MAX_NESTING:
            raise BadRecord(f"it nests deeper than the limit of {MAX_NESTING} levels.")
        if isinstance(value, dict):
            yield from self._walk_object(value, context)
        elif isinstance(value, list | tuple):
            if mention := _from_tuple(value, context):
                yield mention
                return
            inside = _Context(*context[:4], is_in_list=True, depth=context.depth + 1)
            for item in value:
                yield from self._walk(item, inside)
        elif context.takes_bare_values and not isinstance(value, bool) and (quote := _as_quote(value)):
            yield Mention(context.implied_type, quote=quote)

    def _walk_object(self, value: _Object, context: _Context) -> Iterator[Mention]:
        shape = tuple(value)
        if (keys := self._keys.get(shape)) is None:
            keys = self._keys[shape] = _assign_keys(shape, self._fields)
        start, quote = value.get(keys.start), value.get(keys.mention)
        if isinstance(start, list) and isinstance(value.get(keys.end), list):
            yield from self._walk(_as_objects(value), context)
            return
        own_types = _as_types(value.get(keys.type))
        types = own_types or [context.implied_type]
        if keys.start is not None and not isinstance(start, list | dict):
            yield from _from_offsets(value, keys, types, _as_quote(quote))
        elif (own_types or _as_quote(quote)) and (ranges := _own_ranges(value, keys)) is not None:
            only_quote = _as_quote(quote) if len(ranges) == 1 else None
            yield from (Mention(kind, *span, only_quote) for span in ranges for kind in types)
        elif as_integer(value.get(keys.end)) is not None:
            raise BadRecord("a span has an end and no start; `span.start` names the field.")
        elif own_types and isinstance(quote, str | int | float):
            yield from (Mention(kind, quote=_as_quote(quote) or "") for kind in own_types)
        elif own_types and context.takes_bare_values and isinstance(quote, list):
            yield from (Mention(own_types[0], quote=_as_quote(item) or "") for item in quote)
        elif context.is_in_list and _is_unreadable_span(value, bool(own_types) and context.takes_bare_values):
            raise BadRecord(
                f"the span {excerpt(value, 80)} has no offsets or quoted text under a known name; "
                "`span: {start: ..., end: ..., type: ..., mention: ...}` names them."
            )
        else:
            yield from self._walk_children(
                value, context._replace(type=own_types[0] if own_types else context.type)
            )

    def _walk_children(self, value: _Object, context: _Context) -> Iterator[Mention]:
        # Strings beside nested objects are ids and time stamps, not mentions.
        is_bare = context.takes_bare_values and not _has_objects(value) and "result" not in value
        for key, item in value.items():
            if is_bare or (isinstance(item, dict | list) and key not in _PREDICTIONS):
                keys = (*context.keys, str(key))
                yield from self._walk(
                    item, _Context(context.text, is_bare, keys, context.type, False, context.depth + 1)
                )


def _is_unreadable_span(value: _Object, must_be_span: bool) -> bool:
    if any(isinstance(item, list | dict) for item in value.values()):
        return False
    numbers = [
        key for key, item in value.items() if type(item) is int and not str(key).lower().endswith("id")
    ]
    return must_be_span or len(numbers) > 1


def _as_objects(value: _Object) -> list[_Object]:
    """Arrow stores a list of objects as an object of lists."""
    lists = {key: items for key, items in value.items() if isinstance(items, list)}
    if len(set(map(len, lists.values()))) > 1:
        raise BadRecord("its lists of starts, ends and types differ in length.")
    return [dict(zip(lists, item, strict=True)) for item in zip(*lists.values(), strict=True)]


def _own_ranges(value: _Object, keys: _Keys) -> list[tuple[int, int]] | None:
    key = keys.start or keys.ranges
    return None if key is None else _as_ranges(value[key], key)


def _has_objects(value: _Object) -> bool:
    return any(
        isinstance(item, dict) or (isinstance(item, list) and any(isinstance(inner, dict) for inner in item))
        for item in value.values()
    )


def _as_types(value: Value) -> list[str | None]:
    if value is None:
        return []
    values = value if isinstance(value, list) else [value]
    return [name for item in values if isinstance(item, str | int | float) and (name := as_name(item))]


def _as_quote(value: Value) -> str | None:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        return value or None
    return as_name(value) if isinstance(value, int | float) else None


def _from_offsets(value: _Object, keys: _Keys, kinds: list[str | None], quote: str | None) -> list[Mention]:
    start, end = as_integer(value[keys.start]), as_integer(value.get(keys.end))
    if quote and is_blank(value[keys.start]):
        return [Mention(kind, quote=quote) for kind in kinds]
    if start is not None and end is None and (length := as_integer(value.get(keys.length))) is not None:
        end = start + length
    if start is None or (end is None and (quote is None or keys.end is not None)):
        raise BadRecord(
            f"the span {excerpt(value, 80)} lacks a whole number for its start or end; "
            "`span.start` and `span.end` name the fields."
        )
    return [Mention(kind, start, end, quote) for kind in kinds]


def _as_ranges(value: Value, key: str | None) -> list[tuple[int, int]] | None:
    """From "3;6", [3, 6], or a list of either. None if the value is something else."""
    if isinstance(value, str):
        match = _RANGE.fullmatch(value)
        return [(int(match[1]), int(match[2]))] if match else None
    if not isinstance(value, list | tuple):
        return None
    numbers = [number for item in value if (number := as_integer(item)) is not None]
    if numbers and len(numbers) == len(value):
        # W2NER and its like list every position of the span.
        if names.simple(key or "").startswith("ind") and numbers == list(
            range(numbers[0], numbers[0] + len(numbers))
        ):
            return [(numbers[0], numbers[-1] + 1)]
        return [(numbers[0], numbers[1])] if len(numbers) == 2 else None
    ranges = []
    for item in value:
        if isinstance(item, dict):
            return None
        if (inner := _as_ranges(item, None)) is None:
            raise BadRecord(f"{excerpt(item)} is not a start and an end.")
        ranges += inner
    return ranges


def _from_tuple(items: list[Value] | tuple[Value, ...], context: _Context) -> Mention | None:
    """[start, end, type] in any order and with or without the text, or [text, type]."""
    if not 2 <= len(items) <= 5 or any(isinstance(item, list | tuple | dict) for item in items):
        return None
    text, keys, is_inner = context.text, context.keys, context.is_in_list
    offset = next(
        (at for at in range(len(items) - 1) if None not in map(as_integer, items[at : at + 2])), None
    )
    if offset is None:
        words = [item for item in items if isinstance(item, str)]
        if is_inner and any(type(item) in (int, float) for item in items):
            raise BadRecord(f"the span {excerpt(list(items))} lacks a whole number for its start or end.")
        return _quote_and_type(words, text) if is_inner and len(words) == len(items) == 2 else None
    if not is_inner and (context.takes_bare_values or not keys):
        return None
    start, end = map(as_integer, items[offset : offset + 2])
    words = [str(item) for item in (*items[:offset], *items[offset + 2 :]) if isinstance(item, str | int)]
    if len(words) > 1 and _BRAT_ID.fullmatch(words[0]):
        del words[0]
    if len(words) > 1:
        marked = text[start:end]
        return _quote_and_type(words, marked if marked in words else text)._replace(start=start, end=end)
    if not words and len(keys) > 1:
        return Mention(keys[-2], start, end, keys[-1])
    return Mention(as_name(words[0]) if words else context.implied_type, start, end)


def _quote_and_type(words: list[str], text: str) -> Mention:
    """The quote is the one that the text holds."""
    quotes, kinds = [word for word in words if word in text], [word for word in words if word not in text]
    if len(quotes) != 1 or len(kinds) != 1:
        raise BadRecord(
            f"of {listed(words)}, any could be the span's type. Write it as an object with `type` and `text`."
        )
    return Mention(as_name(kinds[0]), quote=quotes[0])
