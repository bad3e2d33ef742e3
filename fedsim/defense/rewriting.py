"""Putting records through the defenses that rewrite them: on a client, or as an attacker imitates one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from fedsim.base.errors import Refusal
from fedsim.base.seeds import derive_seed, torch_generator
from fedsim.data.chats import joined
from fedsim.data.offsets import occurrences
from fedsim.data.records import PAIR_SEPARATOR, TURN_SEPARATOR, Entity, Record
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.base import Defense
from fedsim.defense.faults import record_fault
from fedsim.defense.hooks import Defenses, blaming, having

Hook = Literal["rewrite", "imitate_rewrite"]
_SPANS = ("entities", "sensitive", "replaced")


def rewrites(defenses: Defenses) -> bool:
    return bool(having("rewrite", defenses))


def prepare_rewriting(defenses: Defenses, model: AgreedModel, seed: int) -> None:
    """`seed` must be the same in every round."""
    for place, name, defense in having("rewrite", defenses):
        with blaming(name):
            defense.prepare_rewrite(model, torch_generator(derive_seed(seed, "rewrite key", place)))


def rewrite_record(defenses: Defenses, seed: int, record: Record, hook: Hook = "rewrite") -> Record:
    """`seed` must be the same in every round. The texts of a pair or a chat are rewritten one by one."""
    for place, name, defense in having("rewrite", defenses):
        generator = torch_generator(derive_seed(seed, "rewrite", place, record.id))
        with blaming(name):
            new = _joined([_rewritten(defense, hook, part, generator) for part in _parts(record)], record)
        # A hook may build a new record, which must still be clipped with its person's others.
        record = replace(new, id=record.id, person=record.person, window_of=record.window_of)
    return record


def read_back(defenses: Defenses, text: str) -> str:
    for _, name, defense in reversed(having("rewrite", defenses)):
        with blaming(name):
            if not isinstance(text := defense.read_back(text), str):
                raise Refusal(f"read_back returned {type(text).__name__}, not a text.")
    return text


def with_repeats(records: Sequence[Record]) -> list[Record]:
    """One person's records, with every further occurrence of a marked value among them marked too."""
    values = _values(records)
    return [_marking(record, values) for record in records]


def _values(records: Sequence[Record]) -> dict[str, str]:
    """Each marked value's type. Long ones go first, since they may hold others."""
    kinds = {each.text[start:end]: kind for each in records for start, end, kind in each.marked}
    return dict(sorted(kinds.items(), key=lambda pair: -len(pair[0])))


def _marking(record: Record, values: Mapping[str, str]) -> Record:
    spans = list(record.marked)
    for value, kind in values.items():
        spans += [
            Entity(start, end, kind)
            for start, end in occurrences(record.text, value)
            if not any(each.start <= start and end <= each.end for each in spans)
        ]
    return replace(record, sensitive=tuple(spans[len(record.entities) :]))


def _rewritten(defense: Defense, hook: Hook, record: Record, generator: torch.Generator) -> Record:
    new = getattr(defense, hook)(record, generator)
    if fault := record_fault(new):
        raise Refusal(fault)
    if new.text != record.text and new.replaced is record.replaced:
        # The text was set by hand, so these spans may point at other words. A later defense needs the marks.
        is_stale = new.sensitive is record.sensitive and len(new.text) != len(record.text)
        new = replace(new, replaced=(), sensitive=() if is_stale else new.sensitive)
    return _marking(new, _values([record]))


def _parts(record: Record) -> Iterator[Record]:
    ends = [len(record.parts[0]), len(record.text)][: len(record.parts)]
    starts = [0, ends[0] + len(PAIR_SEPARATOR)]
    for first, last, *_ in record.turns or zip(starts, ends, strict=False):
        spans: dict[str, Any] = {
            key: tuple(
                Entity(max(start, first) - first, min(end, last) - first, kind)
                for start, end, kind in getattr(record, key)
                if max(start, first) < min(end, last)
            )
            for key in _SPANS
        }
        yield replace(record, text=record.text[first:last], turns=(), **spans)


def _joined(parts: Sequence[Record], original: Record) -> Record:
    """It has the first one's labels, and the roles of `original`."""
    record, separator = parts[0], TURN_SEPARATOR if original.turns else PAIR_SEPARATOR
    for part in parts[1:]:
        shift = len(record.text) + len(separator)
        spans: dict[str, Any] = {
            key: (
                *getattr(record, key),
                *(Entity(start + shift, end + shift, kind) for start, end, kind in getattr(part, key)),
            )
            for key in _SPANS
        }
        record = replace(record, text=record.text + separator + part.text, **spans)
    _, turns = joined([(turn.type, part.text) for turn, part in zip(original.turns, parts, strict=False)])
    return replace(record, turns=turns)
