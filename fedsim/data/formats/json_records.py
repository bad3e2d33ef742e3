"""JSON arrays and JSON Lines, and the wrappers that tools put around their records."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from fedsim.base.errors import InputError
from fedsim.data import names
from fedsim.data.chats import is_chat
from fedsim.data.formats.rows import Row, Rows, numbered_lines
from fedsim.data.limits import MAX_NESTING
from fedsim.data.notes import BadRecord, Notes, excerpt, listed
from fedsim.data.source import DataSource
from fedsim.data.tagged import are_tags
from fedsim.data.values import Value, word_count

_COMMENTS = re.compile(r"(?:\s*(?://|#).*\n)*\s*")
# Stricter than a first bracket, since lines of text may start with "[1]" or "{name}".
_JSON_START = re.compile(r"""\{\s*["'}]|\[\s*(?:[{"]|\]\s*\Z|\[\s*[\[{"]|null\s*,)""")
_SPACY_PAIR = re.compile(r'\["[^"\\]*(?:\\.[^"\\]*)*",\s*\{')
_GAP = re.compile(r"[\s,]*")
_TOO_DEEP = f"it nests deeper than the limit of {MAX_NESTING} levels."


def is_json(text: str) -> bool:
    if _JSON_START.match(text, _skip(_COMMENTS, text, 0)):
        return True
    # JSON Lines with a damaged first line must not pass for plain text.
    top = [line for _, line in islice(numbered_lines(text), 10) if line.strip()]
    return 2 * sum(line.startswith('{"') for line in top) >= len(top) > 0


def read(text: str, source: DataSource, notes: Notes) -> Rows:
    if text[: (start := _skip(_COMMENTS, text, 0))].strip():
        notes.remark("The comment at the top was ignored.")
        text = "\n" * text.count("\n", 0, start) + text[start:]
    parser = _Parser(text, notes)
    if parser.has_value_per_line():
        rows, values = Rows("jsonl", notes, is_verbatim=True), list(parser.lines())
    else:
        rows, values = Rows("json", notes, is_verbatim=True), list(parser.document())
    if len(values) == 1 and (wrapped := _unwrap(values[0][1], source, notes)) is not None:
        notes.unit, rows.format, values = "record", "json", list(enumerate(wrapped, 1))
    elif rows.format == "json" and len(values) > 1 and values[0][0] == values[-1][0]:
        notes.unit, values = "record", [(number, value) for number, (_, value) in enumerate(values, 1)]
    for place, value in values:
        inherited: Row = {}
        if isinstance(value, dict) and "paragraphs" in value:
            rows.document_starts.append(place)
            # A document's person is that of its sentences.
            inherited = {key: item for key, item in value.items() if source.person and key != "paragraphs"}
        try:
            for row in _as_rows(value):
                rows.add(place, inherited | row if inherited else row)
        except BadRecord as problem:
            notes.reject(str(problem), place)
        if value is None:
            notes.warn("a null in place of a record was left out", place)
    return rows


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


class _Parser:
    """Parses one record at a time, which `json.loads` cannot, so that each keeps its line number."""

    def __init__(self, text: str, notes: Notes) -> None:
        self._text, self._notes = text, notes
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object, strict=False)
        self._line = 1

    def has_value_per_line(self) -> bool:
        """Whether the first or second line is a whole value. The first may be damaged."""
        filled = (line.rstrip(", \t") for _, line in numbered_lines(self._text) if line.strip())
        first, second = next(filled, ""), next(filled, "")
        if not second:
            return first.lstrip().startswith("{") or _SPACY_PAIR.match(first) is not None
        return _is_whole(first) or (first[0] != "[" and second.startswith("{") and _is_whole(second))

    def lines(self) -> Iterator[tuple[int, Value]]:
        for number, line in numbered_lines(self._text):
            self._line, position = number, _skip(_GAP, line, 0)
            try:
                while position < len(line):
                    value, position = self._value(line, position)
                    position = _skip(_GAP, line, position)
                    yield self._line, value
            except json.JSONDecodeError as error:
                self._notes.reject(_describe(error), self._line)

    def document(self) -> Iterator[tuple[int, Value]]:
        """The elements of each top-level array, and any top-level objects."""
        text, in_array = self._text, False
        position = counted = 0
        while (position := _skip(_GAP, text, position)) < len(text):
            self._line, counted = self._line + text.count("\n", counted, position), position
            if text[position] == "[]"[in_array]:
                in_array, position = not in_array, position + 1
                continue
            try:
                value, position = self._value(text, position)
            except json.JSONDecodeError as error:
                raise self._notes.error(_describe(error), error.lineno) from None
            yield self._line, value
        if in_array:
            raise self._notes.error(
                "the JSON array never closes. The file may have been cut short.", self._line
            )

    def _value(self, text: str, start: int) -> tuple[Value, int]:
        try:
            value, end = self._decoder.raw_decode(text, start)
        except RecursionError:
            raise self._notes.error(_TOO_DEEP, self._line) from None
        except (json.JSONDecodeError, InputError):
            raise
        except ValueError:
            raise self._notes.error("it holds a number of thousands of digits.", self._line) from None
        if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING and _is_too_deep(value):
            raise self._notes.error(_TOO_DEEP, self._line)
        return value, end

    def _object(self, pairs: list[tuple[str, Value]]) -> Row:
        fields = dict(pairs)
        if len(fields) < len(pairs) and any(fields[key] != value for key, value in pairs):
            raise self._notes.error("an object has two values under one key.", self._line)
        return fields


def _is_whole(line: str) -> bool:
    try:
        json.JSONDecoder(strict=False).raw_decode(line.lstrip())
    except (ValueError, RecursionError):
        return False
    return True


def _describe(error: json.JSONDecodeError) -> str:
    return f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."


def _is_too_deep(value: Value) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def _unwrap(document: Value, source: DataSource, notes: Notes) -> Sequence[Value] | None:
    """The records inside a file's only object, or None if that object is itself a record."""
    if not isinstance(document, dict) or not document or document.keys() & {"paragraphs", "resourceType"}:
        return None
    if any(map(is_chat, document.values())):
        return None
    named = {names.simple(key): value for key, value in document.items()}
    given = list(map(names.simple, source.texts))
    if any(isinstance(named.get(name), str) for name in (*names.SURELY_TEXT, *given)):
        return None
    if named.keys() & {*names.TEXT, *given, *(first for first, _ in names.PAIRS)} and (
        records := _from_columns(document)
    ):
        return records
    match document:
        case {"columns": list() as columns, "data": [list(), *_] as data}:  # pandas' orient="split"
            return [
                dict(zip(map(str, columns), row, strict=False)) if isinstance(row, list) else row
                for row in data
            ]
    if all(isinstance(value, dict) for value in named.values()) and not named.keys() & {"data", "meta"}:
        return list(document.values())
    has_text = any(isinstance(named.get(name), str) for name in names.TEXT)
    is_annotated_text = has_text or isinstance(named.get("data"), dict) or named.keys() & set(names.TOKENS)
    lists = [
        key
        for key, value in document.items()
        if isinstance(value, list)
        and any(map(_could_be_record, value[:10]))
        and not (is_annotated_text and names.simple(key) in names.ENTITIES + names.NOT_ENTITIES)
    ]
    if not lists:
        return None
    # Lists of one shape are splits, such as train and test.
    shape = _shape(max((document[key] for key in lists), key=len))
    if others := [key for key in lists if _shape(document[key]) != shape]:
        notes.warn(f"what stands under {listed(others)} was not read")
    lists = [key for key in lists if key not in others]
    notes.remark(f"The records are those under {listed(lists)}.")
    return [record for key in lists for record in document[key]]


def _from_columns(document: Row) -> list[Row] | None:
    """A table stored as {column: [value, ...]}, or as pandas' {column: {row number: value}}."""
    columns = list(document.values())
    if all(isinstance(column, dict) for column in columns):
        indexes = dict.fromkeys(index for column in columns for index in column)
        return [{key: column.get(index) for key, column in document.items()} for index in indexes]
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return None
    if any(are_tags(Counter(map(str, column[:1000]))) for column in columns):
        return None
    return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]


def _could_be_record(item: Value) -> bool:
    if isinstance(item, dict):
        keys = {names.simple(key) for key in item}
        if not keys.isdisjoint((*names.TEXT, *names.TOKENS, "data", "paragraphs")) or any(
            map(is_chat, item.values())
        ):
            return True
        item = list(item.values())
    if not isinstance(item, list):
        return False
    return any(isinstance(part, dict) or (isinstance(part, str) and word_count(part) > 2) for part in item)


def _shape(records: list[Value]) -> object:
    return set(records[0]) if isinstance(records[0], dict) else type(records[0])


def _as_rows(value: Value) -> Iterator[Row]:
    match value:
        case {"paragraphs": [{"sentences": list()}, *_] as paragraphs}:
            yield from _spacy_sentences(paragraphs)
        case dict():
            yield value
        case str():
            yield {"text": value}
        case [str() as text, dict() as annotations]:  # spaCy's training pairs
            yield {**annotations, "text": text}
        case [dict(), *_]:
            for item in value:
                yield from _as_rows(item)
        case [[str(), str()], *_] if all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            yield {"tokens": [token for token, _ in value], "tags": [tag for _, tag in value]}
        case [_, *_]:
            yield {str(position): item for position, item in enumerate(value, 1)}
        case None | []:
            pass
        case _:
            raise BadRecord(f"{excerpt(value)} stands where a record should.")


def _spacy_sentences(paragraphs: list[Row]) -> Iterator[Row]:
    """spaCy's version 2 training format."""
    try:
        for paragraph in paragraphs:
            for sentence in paragraph["sentences"]:
                yield {
                    "tokens": [token["orth"] for token in sentence["tokens"]],
                    "tags": [token.get("ner", "O").strip("-") or "O" for token in sentence["tokens"]],
                }
    except (KeyError, TypeError, AttributeError):
        raise BadRecord("its paragraphs lack spaCy's `sentences`, `tokens` and `orth`.") from None
