"""Reading one source, whatever its format, into records."""

import gc
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress
from typing import Literal

from fedsim.base.errors import InputError, suggest
from fedsim.data.builder import Draft, RecordBuilder
from fedsim.data.fields import Field, Fields, Roles
from fedsim.data.formats.detect import read_rows
from fedsim.data.formats.rows import Row, Rows
from fedsim.data.labels import SEPARATORS, ambiguous_label, look_alikes
from fedsim.data.notes import BadRecord, Notes, excerpt, listed
from fedsim.data.person_column import PersonColumn, hint_at_person
from fedsim.data.records import Language, Record, Splits, with_ids
from fedsim.data.review import drop_withdrawn
from fedsim.data.sensitive import Marker
from fedsim.data.source import BUILTIN_PREFIX, DataSource, SpanFields
from fedsim.data.tasks import Task
from fedsim.data.units import check_whole_words, find_convention
from fedsim.data.values import as_name, unpacked

Drafts = list[tuple[int, Row, Draft]]


@dataclass
class Corpus:
    records: list[Record]
    notes: Notes
    format: str
    encoding: str | None = None
    # Where each record starts in its file.
    places: list[int] = field(default_factory=list)
    # Each record's value in the column that `partition.by` names.
    groups: list[str | None] = field(default_factory=list)
    # The names of the fields that were read as text, label, person and entities, and of the unused ones.
    fields: dict[str, list[str]] = field(default_factory=dict)
    # The sizes of a built-in domain's own train, dev and test splits, which `records` holds in that order.
    split_sizes: tuple[int, ...] | None = None
    spare: list[Record] = field(default_factory=list)
    # What tells its people apart.
    people_by: Literal["column", "document", "text"] = "text"
    # Each record's value in the `person` column, which finds a person in another file. Never stored.
    persons: list[str] = field(default_factory=list)

    def keep(self, wanted: list[bool]) -> None:
        self.records, self.persons = (
            list(compress(self.records, wanted)),
            list(compress(self.persons, wanted)),
        )
        self.places, self.groups = list(compress(self.places, wanted)), list(compress(self.groups, wanted))


def read_for(task: Task, source: DataSource, language: Language) -> Corpus:
    return read_corpus(source, language, task.learns_from == "labels", task.is_causal)


def read_corpus(
    source: DataSource, language: Language = "en", multilabel: bool = False, with_answers: bool = False
) -> Corpus:
    """`language` matters only to built-in domains. Under `multilabel`, a record has any number of labels.

    `with_answers` makes a pair of columns that are named like an instruction and its response.
    """
    notes = Notes(source.path, source.skip_bad_records)
    marker = Marker(source.sensitive, notes)
    corpus = (
        _read_builtin(source, language, marker, notes)
        if source.is_builtin
        else _read_file(source, marker, notes, multilabel, with_answers)
    )
    marker.report_unmatched()
    return corpus


def _read_builtin(source: DataSource, language: Language, marker: Marker, notes: Notes) -> Corpus:
    from fedsim.data.synthetic import DOMAINS, generate
    from fedsim.data.synthetic.corpus import spare_records

    domain = source.path.removeprefix(BUILTIN_PREFIX)
    if domain not in DOMAINS:
        raise InputError(f"There is no built-in domain {excerpt(domain)}. {suggest(domain, DOMAINS)}")
    plain = DataSource(path=source.path)
    unusable = [
        option
        for option in DataSource.model_fields
        if option not in ("sensitive", "partition") and getattr(source, option) != getattr(plain, option)
    ]
    if source.sensitive.columns:
        unusable.append("sensitive.columns")
    if source.partition and source.partition.by not in (None, "label"):
        unusable.append("partition.by")
    if unusable:
        raise notes.error(f"`{unusable[0]}` is for files, and this is a built-in domain.")
    splits: Splits = generate(domain, language)
    records = with_ids([marker.mark(record, {}) for split in splits for record in split])
    groups = [record.label for record in records]
    spare = with_ids(spare_records(domain, language), "spare-")
    return Corpus(
        records, notes, "synthetic", groups=groups, split_sizes=tuple(map(len, splits)), spare=spare
    )


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Parsed records hold no cycles, yet the collector would spend a third of the time looking for them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_cycle_collection()
def _read_file(
    source: DataSource, marker: Marker, notes: Notes, multilabel: bool, with_answers: bool
) -> Corpus:
    rows = read_rows(source, notes)
    source = source.model_copy(
        update={key: value for key, value in rows.defaults.items() if getattr(source, key) is None}
    )
    drop_withdrawn(rows, source)
    if not rows.items:
        raise _no_records(notes)
    fields = Fields(rows)
    roles = fields.assign_roles(source, with_answers)
    sensitive = {name: fields.named(name, "sensitive.columns") for name in source.sensitive.columns}
    by = source.partition.by if source.partition else None
    group = fields.named(by, "partition.by") if by and by != "label" else None
    builder = RecordBuilder(rows, roles, source)
    drafts = _draft_all(rows, builder)
    _check_links(drafts, source, notes)
    # Beside tokens and no text, offsets counted tokens, and the drafts have them in characters already.
    if roles.text:
        drafts = _in_characters(drafts, source.span, rows.had_crlf, notes)
    corpus = Corpus([], notes, rows.format, rows.encoding)
    column, persons = PersonColumn(roles.person.name if roles.person else "", notes), corpus.persons
    for place, row, draft in drafts:
        try:
            record = builder.finish(draft, place)
            if roles.person:
                persons.append(column.key(roles.person.get(row), place))
        except BadRecord as problem:
            notes.reject(str(problem), place)
            continue
        corpus.records.append(
            marker.mark(record, {name: found.get(row) for name, found in sensitive.items()}, place)
        )
        corpus.places.append(place)
        if by:
            corpus.groups.append(as_name(group.get(row)) if group else record.label)
    if not corpus.records:
        raise _no_records(notes)
    starts = rows.document_starts
    documents = [bisect_right(starts, place) for place in corpus.places] if starts else []
    corpus.records = with_ids(corpus.records, documents=documents, persons=persons)
    corpus.people_by = "column" if persons else "document" if documents else "text"
    if not roles.person:
        hint_at_person((found.path for found in fields.unused(roles)), notes)
    elif group == roles.person:
        # These values name the clients, and the server sees those names.
        corpus.groups = [record.person for record in corpus.records]
    corpus.fields = _describe(fields, roles, list(sensitive.values()))
    if not multilabel:
        _check_classes(corpus)
    elif roles.label and not any(
        isinstance(unpacked(roles.label.get(row)), list | dict) for row in rows.items
    ):
        _split_labels(corpus)
    _check_spellings(corpus)
    return corpus


def _no_records(notes: Notes) -> InputError:
    return InputError(" ".join([f"{notes.name} holds no records.", *notes.warnings]))


def _draft_all(rows: Rows, builder: RecordBuilder) -> Drafts:
    drafts = []
    for place, row in zip(rows.places, rows.items, strict=True):
        try:
            if draft := builder.draft(row, place):
                drafts.append((place, row, draft))
        except BadRecord as problem:
            rows.notes.reject(str(problem), place + problem.token if rows.has_token_per_line else place)
    return drafts


def _check_links(drafts: Drafts, source: DataSource, notes: Notes) -> None:
    links = [(place, excerpt(draft.text)) for place, _, draft in drafts if draft.is_link]
    if 2 * len(links) > len(drafts) and not (source.text or source.format):
        raise notes.error(
            f"its texts are paths or URLs, such as {links[0][1]}, and fedsim does not open those. Put the "
            "texts themselves in the file. To train on the paths, set `text` or `format`.",
            links[0][0],
        )
    for place, link in links:
        notes.warn("a text is only a path or URL, which was not opened", place, link)


def _in_characters(drafts: Drafts, span: SpanFields, had_crlf: bool, notes: Notes) -> Drafts:
    annotated = [(place, draft.text, draft.mentions) for place, _, draft in drafts if draft.mentions]
    convention = find_convention(annotated, span, had_crlf, notes)
    recounted = []
    for place, row, draft in drafts:
        try:
            draft.recount(convention)
            recounted.append((place, row, draft))
        except BadRecord as problem:
            notes.reject(str(problem), place)
    check_whole_words([(place, draft.text, draft.mentions) for place, _, draft in recounted], span, notes)
    return recounted


def _describe(fields: Fields, roles: Roles, sensitive: list[Field]) -> dict[str, list[str]]:
    described: dict[str, list[Field | None]] = {
        "text": [roles.text or roles.tokens, roles.input, roles.second],
        "label": [roles.label],
        "person": [roles.person],
        "entities": [*roles.tags, *roles.spans],
        "sensitive": [*sensitive, roles.sensitive],
        "unused": [found for found in fields.unused(roles) if found not in sensitive],
    }
    return {role: [found.name for found in chosen if found] for role, chosen in described.items()}


def _check_classes(corpus: Corpus) -> None:
    labels = {record.label for record in corpus.records if record.label is not None}
    several = "unless the task is `multilabel`"
    for place, record in zip(corpus.places, corpus.records, strict=True):
        if record.labels:
            corpus.notes.warn(
                f"a record has several labels, which are one class {several}", place, str(record.label)
            )
        if labels and record.label is None:
            corpus.notes.warn("a record has no label, though others do", place)
    for label in sorted(labels):
        if label not in (parts := re.split(f" ?[{SEPARATORS}] ?", label)) and not labels.isdisjoint(parts):
            corpus.notes.warn(
                f"what looks like several labels is one class {several}", example=excerpt(label)
            )


def _split_labels(corpus: Corpus) -> None:
    cells = {record.label or "" for record in corpus.records}
    if separator := next((each for each in SEPARATORS if any(each in cell for cell in cells)), None):
        corpus.notes.warn(f"labels were split at every {separator}. To keep them whole, write them as lists")
        corpus.records = [
            record.with_labels(filter(None, map(as_name, (record.label or "").split(separator))))
            for record in corpus.records
        ]


def _check_spellings(corpus: Corpus) -> None:
    labels = {label for record in corpus.records for label in record.all_labels}
    if message := ambiguous_label(labels):
        corpus.notes.remark(message)
    types = {entity.type for record in corpus.records for entity in record.entities}
    for group in (*look_alikes(labels), *look_alikes(types)):
        corpus.notes.warn(f"the labels {listed(group)} differ only in case or form, and stay separate")
