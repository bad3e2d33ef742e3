"""One piece of private text, and a client's collection of them."""

from dataclasses import dataclass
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

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "text": self.text,
            "label": self.label,
            "entities": [entity._asdict() for entity in self.entities],
        }
        if self.sensitive:
            fields["sensitive"] = [span._asdict() for span in self.sensitive]
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Record":
        """The inverse of `to_json`, for files that fedsim wrote itself."""
        return cls(
            fields["text"],
            fields["label"],
            tuple(Entity(**entity) for entity in fields["entities"]),
            tuple(Entity(**span) for span in fields.get("sensitive", ())),
        )


class Splits(NamedTuple):
    train: list[Record]
    dev: list[Record]
    test: list[Record]
