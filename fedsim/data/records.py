"""One piece of private text, and a client's collection of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

Language = Literal["en", "zh"]


class Entity(NamedTuple):
    """A span of characters; `end` is exclusive."""

    start: int
    end: int
    type: str


@dataclass(frozen=True, slots=True)
class Record:
    text: str
    label: str | None = None
    # Annotated spans, which may nest. NER trains on the outermost; all of them count for NERR.
    entities: tuple[Entity, ...] = ()
    # Spans that the user marked for the audit. They count for NERR and are not trained on.
    sensitive: tuple[Entity, ...] = ()
    # Where it has several. `label` then joins them into one class.
    labels: tuple[str, ...] = ()

    @property
    def all_labels(self) -> tuple[str, ...]:
        return self.labels or (() if self.label is None else (self.label,))

    def with_labels(self, names: Iterable[str]) -> "Record":
        own = tuple(sorted(set(names)))
        return replace(self, label="+".join(own) or None, labels=own if len(own) > 1 else ())

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "text": self.text,
            "label": list(self.labels) or self.label,
            "entities": [entity._asdict() for entity in self.entities],
        }
        if self.sensitive:
            fields["sensitive"] = [span._asdict() for span in self.sensitive]
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Record":
        """The inverse of `to_json`, for files that fedsim wrote itself."""
        label = fields["label"]
        record = cls(
            fields["text"],
            None if isinstance(label, list) else label,
            tuple(Entity(**entity) for entity in fields["entities"]),
            tuple(Entity(**span) for span in fields.get("sensitive", ())),
        )
        return record.with_labels(label) if isinstance(label, list) else record


class Splits(NamedTuple):
    train: list[Record]
    dev: list[Record]
    test: list[Record]
