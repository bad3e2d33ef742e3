"""Parquet, with the names of classes where Hugging Face `datasets` wrote the file."""

import json
import math
from typing import Any

from fedsim.data.formats.rows import Rows
from fedsim.data.notes import Notes
from fedsim.data.source import DataSource
from fedsim.data.text import check_size

# Few, since a repeated value is stored once and unpacked for each row.
_ROWS_AT_ONCE = 256


def read(raw: bytes, source: DataSource, notes: Notes) -> Rows:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    if source.part:
        raise notes.error("`part` names a sheet or a split, and this file has neither.")
    notes.unit = "record"
    rows, unpacked = Rows("parquet", notes, is_verbatim=True), 0
    try:
        file = ParquetFile(pyarrow.BufferReader(raw))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(notes.name, sum(group.total_byte_size for group in groups))
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features")
        for batch in file.iter_batches(_ROWS_AT_ONCE):
            check_size(notes.name, unpacked := unpacked + batch.nbytes)
            for row in batch.to_pylist():
                rows.add(len(rows.items) + 1, _plain(row, features))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise notes.error(f"it cannot be read as Parquet: {error}") from None
    return rows


def _plain(value: Any, feature: Any) -> Any:
    """As JSON would hold it."""
    feature = feature[0] if isinstance(feature, list) else feature or {}
    if isinstance(value, list | tuple):
        return [_plain(item, feature.get("feature", feature)) for item in value]
    if isinstance(value, dict):
        fields = feature.get("feature", feature) if "_type" in feature else feature
        return {key: _plain(item, fields.get(key)) for key, item in value.items()}
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, bytes):
        # Hive and Impala store text so. Anything else is a picture or the like.
        text = value.decode(errors="replace")
        return None if "\ufffd" in text else text
    return value if isinstance(value, str | int | None) else str(value)
