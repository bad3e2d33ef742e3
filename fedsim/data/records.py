"""One piece of private text, and a client's collection of them."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

Language = Literal["en", "zh"]
"""`en` or `zh`."""
# Between the two texts of a pair in `Record.text`, and what people see in its place.
PAIR_SEPARATOR, PAIR_DIVIDER = "\x1f", " ||| "
USER, ASSISTANT, TURN_SEPARATOR = "user", "assistant", "\n"
_KEYS = ("id", "person", "window_of")


class Entity(NamedTuple):
    """A span of a record's text.

    Args:
        start, end, type: Its characters, `end` exclusive, and its kind.
    """

    start: int
    end: int
    type: str


@dataclass(frozen=True, slots=True)
class Record:
    """One text, a pair of texts or a chat, with its annotations.

    Two records are equal if their texts, labels and spans are. An `id` is made of the record's position in
    its source, never of its text, and is empty for a record that was not read from a source.

    Args:
        text: The private text. A pair has U+001F between its two `parts`, and spans index the whole.
        label, labels: Its class, or several joined with `+` and also listed.
        entities: Spans, which may nest. NER trains on the outermost; all count for NERR.
        sensitive: Spans that count for NERR and are not trained on.
        turns: Of a chat, each message's span, with its role as the type. A line break divides them.
        id: Unique within a client.
        person: Equal for the records of one person. It is made of a position, never of the file's own ids.
        window_of: The `id` of the long record that it was cut from, if any.
        replaced: The spans that `replacing` put in.
    """

    text: str
    label: str | None = None
    entities: tuple[Entity, ...] = ()
    sensitive: tuple[Entity, ...] = ()
    labels: tuple[str, ...] = ()
    turns: tuple[Entity, ...] = field(default=(), kw_only=True)
    id: str = field(default="", compare=False, kw_only=True)
    person: str = field(default="", compare=False, kw_only=True)
    window_of: str = field(default="", compare=False, kw_only=True)
    replaced: tuple[Entity, ...] = field(default=(), compare=False, kw_only=True, repr=False)

    @property
    def parts(self) -> tuple[str, ...]:
        """Its one text, or the two of a pair."""
        return tuple(self.text.split(PAIR_SEPARATOR, 1))

    @property
    def marked(self) -> tuple[Entity, ...]:
        """Its entities and its sensitive spans."""
        return (*self.entities, *self.sensitive)

    def replacing(self, edits: Iterable[tuple[int, int, str]]) -> "Record":
        """A copy with new text for each `(start, end, text)`, and with its spans moved along.

        Edits must not overlap. A span that touches an edit takes in all of its new text.
        """
        pieces: list[str] = []
        # Each edit's range in the old text, and in the new one.
        moves, cursor, shift = [], 0, 0
        for start, end, new in sorted(edits):
            if not cursor <= start <= end <= len(self.text):
                raise ValueError("The edits overlap, or lie outside the text.")
            if new != self.text[start:end]:
                pieces += [self.text[cursor:start], new]
                moves.append((start, end, start + shift, start + shift + len(new)))
                cursor, shift = end, shift + len(new) - (end - start)

        def moved(spans: Iterable[Entity]) -> Iterator[Entity]:
            for start, end, kind in spans:
                new_start, new_end = start, end
                for old_from, old_to, new_from, new_to in moves:
                    if old_from <= start:
                        new_start = new_from if start < old_to else start - old_to + new_to
                    if old_from < end:
                        new_end = max(0, end - old_to) + new_to
                if new_start < new_end:
                    yield Entity(new_start, new_end, kind)

        return replace(
            self,
            text="".join([*pieces, self.text[cursor:]]),
            entities=tuple(moved(self.entities)),
            sensitive=tuple(moved(self.sensitive)),
            turns=tuple(moved(self.turns)),
            replaced=(*moved(self.replaced), *(Entity(*move[2:], "") for move in moves)),
        )

    @property
    def all_labels(self) -> tuple[str, ...]:
        return self.labels or (() if self.label is None else (self.label,))

    def with_labels(self, names: Iterable[str]) -> "Record":
        labels = tuple(sorted(set(names)))
        return replace(self, label="+".join(labels) or None, labels=labels if len(labels) > 1 else ())

    @property
    def plain_text(self) -> str:
        """Without the case and spacing that tokenizers drop. Copies have the same."""
        return " ".join(self.text.casefold().split())

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "text": self.text,
            "label": list(self.labels) or self.label,
            "entities": [entity._asdict() for entity in self.entities],
        }
        for key in ("sensitive", "turns"):
            if spans := getattr(self, key):
                fields[key] = [span._asdict() for span in spans]
        return fields | {key: value for key in _KEYS if (value := getattr(self, key))}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Record":
        # Unchecked: only for files that fedsim wrote itself.
        label = fields["label"]
        record = cls(
            fields["text"],
            None if isinstance(label, list) else label,
            tuple(Entity(**entity) for entity in fields["entities"]),
            tuple(Entity(**span) for span in fields.get("sensitive", ())),
            turns=tuple(Entity(**span) for span in fields.get("turns", ())),
            **{key: fields.get(key, "") for key in _KEYS},
        )
        return record.with_labels(label) if isinstance(label, list) else record


def with_ids(
    records: Sequence[Record],
    prefix: str = "",
    documents: Sequence[Hashable] = (),
    persons: Sequence[Hashable] = (),
) -> list[Record]:
    """The records, numbered from 1, each with its person.

    That is its entry in `persons`. Otherwise a document, or else a record, is one person with its copies.
    People and documents that only share a text stay apart, or one stock sentence would join them all.
    """
    keys = persons or _contents(records, documents)
    # A named person never has a record's id, which is how `privacy_unit` knows that people were named.
    mark = "person-" if persons else ""
    firsts: dict[Hashable, str] = {}
    numbered = []
    for number, (record, key) in enumerate(zip(records, keys, strict=True), 1):
        record_id = f"{prefix}{number}"
        numbered.append(replace(record, id=record_id, person=firsts.setdefault(key, mark + record_id)))
    return numbered


def _contents(records: Sequence[Record], documents: Sequence[Hashable]) -> list[str]:
    """The text of each record's document, or its own."""
    texts = [record.plain_text for record in records]
    if not documents:
        return _subjects(records) if records and all(len(each.parts) == 2 for each in records) else texts
    parts: dict[Hashable, list[str]] = {}
    for document, text in zip(documents, texts, strict=True):
        parts.setdefault(document, []).append(text)
    whole = {document: "\n".join(own) for document, own in parts.items()}
    return [whole[document] for document in documents]


def _subjects(pairs: Sequence[Record]) -> list[str]:
    """The text that each pair is about, as a premise is for its hypotheses, or a query for its passages.

    It is the first, unless those are the shorter ones and are questions about fewer passages, or stock
    questions, each in more pairs than there are such questions.
    """
    first, second = ([Record(pair.parts[side]).plain_text for pair in pairs] for side in (0, 1))
    are_questions = len(set(second)) < len(set(first)) or len(set(first)) ** 2 < len(pairs)
    return second if are_questions and sum(map(len, first)) < sum(map(len, second)) else first


class Splits(NamedTuple):
    train: list[Record]
    dev: list[Record]
    test: list[Record]
