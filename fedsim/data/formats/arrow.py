"""Parquet files and Hugging Face `datasets`, which both hold Arrow tables."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pyarrow
from pyarrow import types
from pyarrow.parquet import ParquetFile

from fedsim.base.errors import suggest
from fedsim.data import names
from fedsim.data.formats.rows import Rows
from fedsim.data.notes import Notes, excerpt, listed
from fedsim.data.source import HUB_PREFIX, DataSource, local_path
from fedsim.data.text import check_size
from fedsim.data.values import Value, is_blank

if TYPE_CHECKING:
    from datasets import Dataset

# Few, since a repeated value is stored once and unpacked for each row.
_ROWS_AT_ONCE = 256
# How `datasets` describes columns, as JSON. It holds the names of classes.
Features = dict[str, Any]


def read_parquet(raw: bytes, source: DataSource, notes: Notes) -> Rows:
    rows = Rows("parquet", notes, is_verbatim=True)
    try:
        file = ParquetFile(pyarrow.BufferReader(raw))
        schema = _usable_columns(file.schema_arrow, source)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        prefixes = tuple(f"{name}." for name in schema.names)
        used = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
        check_size(notes.name, sum(chunk.total_uncompressed_size for chunk in used))
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features") or {}
        _add(rows, file.iter_batches(_ROWS_AT_ONCE, columns=schema.names), schema, features)
    except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise notes.error(f"it cannot be read as Parquet: {error}") from None
    return rows


def read_dataset(source: DataSource, notes: Notes) -> Rows:
    splits = _load(source, notes)
    if source.part:
        if source.part not in splits:
            raise notes.error(f"there is no split {excerpt(source.part)}. {suggest(source.part, splits)}")
        splits = {source.part: splits[source.part]}
    rows, size = Rows("datasets", notes, is_verbatim=True), 0
    for name, split in splits.items():
        schema = _usable_columns(split.data.schema, source)
        table = split.with_format("arrow", columns=schema.names)[:]
        check_size(notes.name, size := size + table.nbytes)
        classes = [key for key, feature in split.features.items() if hasattr(feature, "names")]
        if len(splits) > 1 and any(table[key].unique().to_pylist() == [-1] for key in classes):
            notes.warn(f"the split {excerpt(name)} was left out, as its labels are withheld")
        else:
            _add(rows, table.to_batches(_ROWS_AT_ONCE), schema, split.features.to_dict())
    if len(splits) > 1:
        notes.remark(f"The splits {listed(list(splits))} were read as one; set `part` to read just one.")
    return rows


def _load(source: DataSource, notes: Notes) -> dict[str, "Dataset"]:
    try:
        import datasets
    except ImportError:
        raise notes.error("reading it needs an extra: pip install 'fedsim[datasets]'.") from None
    try:
        if source.is_on_hub:
            name, _, subset = source.path.removeprefix(HUB_PREFIX).partition(":")
            loaded = datasets.load_dataset(name, subset or None)
        else:
            loaded = datasets.load_from_disk(str(local_path(source.path)))
    except Exception as error:  # Network, Arrow and Hub errors share no base class.
        raise notes.error(f"`datasets` could not load it: {error}") from error
    return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}


def _usable_columns(schema: pyarrow.Schema, source: DataSource) -> pyarrow.Schema:
    """The columns that an option names, and of the others what could be a text, a label or a span."""
    named = {names.simple(step) for name in source.named_columns for step in (name, name.split(".")[-1])}
    return pyarrow.schema(_usable_fields(schema, named))


def _usable_fields(fields: Iterable[pyarrow.Field], named: set[str]) -> list[pyarrow.Field]:
    usable = []
    for field in fields:
        kind = field.type.value_type if types.is_dictionary(field.type) else field.type
        inner = _usable_fields(map(kind.field, range(kind.num_fields)), named)
        # `datasets` keeps pictures and sound under `bytes`.
        is_unusable = (types.is_temporal(kind) or field.name == "bytes") and not kind.num_fields
        if types.is_struct(kind) and inner:
            usable.append(field.with_type(pyarrow.struct(inner)))
        elif inner and not types.is_map(kind):
            usable.append(field.with_type(pyarrow.large_list(inner[0])))
        elif names.simple(field.name) in named or not (is_unusable or kind.num_fields):
            usable.append(field)
        elif types.is_map(kind) and inner[0].type.num_fields == 2:
            usable.append(field.with_type(pyarrow.map_(*inner[0].type)))
    return usable


def _add(
    rows: Rows, batches: Iterable[pyarrow.RecordBatch], schema: pyarrow.Schema, features: Features
) -> None:
    rows.notes.unit, size = "record", 0
    for batch in batches:
        check_size(rows.notes.name, size := size + batch.nbytes)
        columns = {}
        for field in schema:
            try:
                values = batch[field.name].cast(field.type).to_pylist()
            except (ValueError, OverflowError, KeyError) as error:
                raise rows.notes.error(f"its column {excerpt(field.name)} cannot be read: {error}") from None
            columns[field.name] = [_as_json(value, features.get(field.name)) for value in values]
        for row in zip(*columns.values(), strict=True):
            rows.add(len(rows.items) + 1, dict(zip(columns, row, strict=True)))


def _as_json(value: object, described: Features | list[Features] | None) -> Value:
    """The value as JSON would hold it, with the names of classes in place of their numbers."""
    feature = described[0] if isinstance(described, list) else described or {}
    if isinstance(value, list | tuple):
        return [_as_json(item, feature.get("feature", feature)) for item in value]
    if isinstance(value, dict):
        fields = feature.get("feature", feature) if "_type" in feature else feature
        return {key: _as_json(item, fields.get(key)) for key, item in value.items()}
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    if isinstance(value, float):
        return None if is_blank(value) else value
    if isinstance(value, bytes):
        # Hive and Impala store text so. Anything else is a picture or the like.
        text = value.decode(errors="replace")
        return None if "\ufffd" in text else text
    return value if isinstance(value, str | int | None) else str(value)
