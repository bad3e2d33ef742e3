"""From one row of a file to one record, once the roles of the fields are known."""

import re
import unicodedata
from dataclasses import dataclass, field

from fedsim.data import chats
from fedsim.data.fields import Field, Roles
from fedsim.data.formats.rows import Row, Rows
from fedsim.data.labels import is_multi_hot, label_studio_choices, read_labels
from fedsim.data.limits import MAX_RECORD_CHARACTERS
from fedsim.data.mentions import Mention, MentionFinder
from fedsim.data.notes import BadRecord, excerpt
from fedsim.data.offsets import check_bounds, locate
from fedsim.data.records import PAIR_SEPARATOR, Entity, Record
from fedsim.data.source import DataSource
from fedsim.data.tagged import (
    Offsets,
    TagLayer,
    are_characters,
    as_sequence,
    implied_tokens,
    join_tokens,
    locate_tokens,
)
from fedsim.data.units import Convention
from fedsim.data.values import Value, is_base64, is_blank, unpacked

_SURROGATE = re.compile("[\ud800-\udfff]")
# Label Studio exports these in place of the texts that it was given as files.
_LABEL_STUDIO_FILE = re.compile(r"(?:https?://[^/\s]+)?/data/(?:upload|local-files)/.*")
_LINK = re.compile(
    r"[a-z][a-z\d+]*://\S+"
    r"|(?:[.~]*/|[A-Z]:[\\/]|\\\\|[a-z][a-z\d+]*://)\w[^\n]{0,250}\.[a-z]{3,4}"
    r"|(?:\S{1,250}|[\w-]+[\\/][^\n]{1,250})\.(?:txt|pdf|docx?|html?)",
    re.IGNORECASE,
)


@dataclass(slots=True)
class Draft:
    """A record with its offsets as the file gives them. How they count is decided for the whole file."""

    text: str
    labels: list[str] = field(default_factory=list)
    entities: list[Entity] = field(default_factory=list)
    mentions: list[Mention] = field(default_factory=list)
    sensitive: list[Mention] = field(default_factory=list)
    turns: tuple[Entity, ...] = ()

    @property
    def is_link(self) -> bool:
        return _LINK.fullmatch(self.text) is not None

    def recount(self, convention: Convention) -> None:
        self.mentions = [convention.to_characters(self.text, mention) for mention in self.mentions]
        self.sensitive = [convention.to_characters(self.text, mention) for mention in self.sensitive]


def _string(value: Value) -> str:
    """A stray separator would make a pair of one text."""
    if not isinstance(value, str) and not is_blank(value):
        raise BadRecord(f"its text is {excerpt(value)}, which is not a string.")
    return value.replace(PAIR_SEPARATOR, " ") if isinstance(value, str) else ""


def _in_pair(mention: Mention, text: str) -> Mention:
    """Only its quote shows whether a span counts from the start of the first text or of the second."""
    kind, start, _, quote = mention
    if start is None or (quote and text.startswith(quote, start)):
        return mention
    if not quote:
        raise BadRecord("a span could lie in either text. Quote its text in it, or set `text` to one column.")
    return Mention(kind, start + text.index(PAIR_SEPARATOR) + 1, None, quote)


class RecordBuilder:
    def __init__(self, rows: Rows, roles: Roles, source: DataSource) -> None:
        self._roles, self._source, self._notes = roles, source, rows.notes
        self._finder = MentionFinder(source.span)
        # Trimming or normalising a text would shift its offsets.
        self._tidies = not (rows.is_verbatim or roles.spans or roles.tags or roles.sensitive)
        self._layers = {
            found: TagLayer(
                found.path[-1], (unpacked(found.get(row)) for row in rows.items), source.tag_names
            )
            for found in roles.tags
        }
        self._is_multi_hot = bool(roles.label) and is_multi_hot(map(self._label_value, rows.items))
        if self._is_multi_hot:
            self._notes.remark("Labels are lists of 0 and 1, so each is named by its place, from 0.")
        tokens = roles.tokens
        self._has_character_tokens = tokens is not None and are_characters(
            as_sequence(unpacked(tokens.get(row))) for row in rows.items[:300]
        )

    def draft(self, row: Row, place: int) -> Draft | None:
        """None for a record without text."""
        text, turns = self._chat(row) if self._roles.is_chat else ("", ())
        text, offsets = (text, None) if self._roles.is_chat else self._text(row)
        if len(text) > MAX_RECORD_CHARACTERS:
            raise BadRecord(
                f"its text has {len(text):,} characters, over the limit of {MAX_RECORD_CHARACTERS:,}."
            )
        parts = text.split(PAIR_SEPARATOR)
        if any(map(is_blank, parts)):
            self._notes.warn("a record without text was left out", place)
            return None
        if any(map(is_base64, parts)):
            raise BadRecord("its text is in base64, which fedsim does not decode.")
        if _LABEL_STUDIO_FILE.fullmatch(text):
            raise BadRecord(f"{excerpt(text)} is the path of a file in Label Studio, in place of its text.")
        if not text.isascii() and _SURROGATE.search(text):
            self._notes.warn("half of a surrogate pair, which is no character, became U+FFFD", place)
            text = _SURROGATE.sub("\ufffd", text)
        tidy = PAIR_SEPARATOR.join(map(self._tidy, text.split(PAIR_SEPARATOR))) if self._tidies else text
        draft = Draft(tidy, self._labels(row), turns=turns)
        for found, layer in self._layers.items():
            tags = as_sequence(unpacked(found.get(row)))
            draft.entities += layer.entities(tags, offsets or implied_tokens(text, len(tags)))
        for found in self._roles.spans:
            draft.mentions += self._mentions(found, row, text, place)
        if offsets and not self._roles.text:
            draft.mentions = [self._in_characters(mention, offsets, text) for mention in draft.mentions]
        if self._roles.sensitive:
            draft.sensitive = self._mentions(self._roles.sensitive, row, text, place)
        return draft

    def finish(self, draft: Draft, place: int) -> Record:
        entities, repeats = locate(draft.text, draft.mentions, self._notes, place)
        if repeats:
            self._notes.remark(
                "Where a listed value recurs in its text, the repeats are marked as sensitive."
            )
        marked, _ = locate(draft.text, draft.sensitive, self._notes, place)
        spans = tuple(sorted(draft.entities + entities)), tuple(sorted(marked + repeats))
        record = Record(draft.text, draft.labels[0] if draft.labels else None, *spans, turns=draft.turns)
        return record.with_labels(draft.labels) if len(draft.labels) > 1 else record

    def _chat(self, row: Row) -> tuple[str, tuple[Entity, ...]]:
        fields = filter(None, (self._roles.text, self._roles.second))
        messages = [
            (role, _string(text)) for each in fields for role, text in chats.read_messages(each.get(row))
        ]
        return chats.joined([(role, self._tidy(text) if self._tidies else text) for role, text in messages])

    def _text(self, row: Row) -> tuple[str, Offsets | None]:
        """The text, and where the record's tokens lie in it if it has any."""
        text_field, tokens_field = self._roles.text, self._roles.tokens
        for found in (text_field or tokens_field, self._roles.second):
            if found and found.path[0] not in row:
                raise BadRecord(f"it has no field {excerpt(found.name)}.")
        parts = [_string(found.get(row)) for found in (text_field, self._roles.second) if found]
        if self._roles.input and not is_blank(more := _string(self._roles.input.get(row))):
            parts[0] = f"{parts[0].rstrip()}\n\n{more.lstrip()}"
        text = PAIR_SEPARATOR.join(parts)
        if tokens_field is None or (text_field and not self._layers):
            return text, None
        values = as_sequence(unpacked(tokens_field.get(row)))
        tokens = [token for token in values if isinstance(token, str) and token]
        if len(tokens) < len(values):
            if any(isinstance(token, list | dict) for token in values):
                raise BadRecord("its tokens are not all strings.")
            tokens = [" " if is_blank(token) else str(token) for token in values]
        if text and (offsets := locate_tokens(text, tokens)):
            return text, offsets
        if text:
            self._notes.remark("Where a record's tokens do not spell its text, the tokens were read.")
        text, offsets = join_tokens(tokens, self._has_character_tokens)
        return _string(text), offsets

    def _tidy(self, text: str) -> str:
        trimmed = text.strip()
        if len(trimmed) < len(text):
            self._notes.remark("Spaces around texts were trimmed.")
        composed = unicodedata.normalize("NFC", trimmed)
        if composed != trimmed:
            self._notes.remark("Accents stored apart from their letters were joined to them (NFC).")
        return composed

    def _label_value(self, row: Row) -> Value:
        if self._roles.label:
            return self._roles.label.get(row)
        return None if self._source.label is False else list(label_studio_choices(row))

    def _labels(self, row: Row) -> list[str]:
        default = self._source.default_label
        labels = read_labels(self._label_value(row), self._notes, self._is_multi_hot)
        return labels or ([default] if default else [])

    def _mentions(self, found: Field, row: Row, text: str, place: int) -> list[Mention]:
        raw = found.get(row)
        value = unpacked(raw)
        if is_blank(value):
            return []
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and value not in text:
            raise BadRecord(f"its {excerpt(found.name)} is not valid JSON: {excerpt(raw)}.")
        mentions = self._finder.find(value, text, takes_bare_values=found in self._roles.values)
        if not mentions and not isinstance(value, list | dict):
            raise BadRecord(f"its {excerpt(found.name)} is {excerpt(value)}, where other records have spans.")
        if PAIR_SEPARATOR in text:
            mentions = [_in_pair(mention, text) for mention in mentions]
        # A column of plain values names their type.
        column_type = (
            found.path[-1] if self._source.entities and len(mentions) and mentions[0].start is None else None
        )
        return [mention if mention.type else mention._replace(type=column_type) for mention in mentions]

    def _in_characters(self, mention: Mention, offsets: Offsets, text: str) -> Mention:
        """Beside a list of tokens and no text, offsets count tokens."""
        if mention.start is None or mention.end is None:
            return mention._replace(start=None)
        end = mention.end + bool(self._source.span.inclusive)
        if mention.quote and 0 <= mention.start < len(offsets):
            return Mention(mention.type, offsets[mention.start][0], None, mention.quote)
        check_bounds(mention.start, end, len(offsets), "tokens")
        start, end = offsets[mention.start][0], offsets[end - 1][1]
        return Mention(mention.type, start, None, text[start:end])
