"""Hugging Face `datasets`: a name on the Hub, or a folder written by `save_to_disk`."""

import os
from pathlib import Path
from typing import Any

from fedsim.base.errors import suggest
from fedsim.data.formats.rows import Rows
from fedsim.data.notes import Notes, excerpt, listed
from fedsim.data.source import HUB_PREFIX, DataSource, local_path
from fedsim.data.text import check_size

_MEDIA = ("Audio", "Image", "Pdf", "Video")


def is_saved_folder(path: Path) -> bool:
    # Unlike Path.is_file, this does not raise on a name that is too long or a folder that is closed.
    return any(os.path.isfile(path / name) for name in ("dataset_dict.json", "state.json"))  # noqa: PTH113


def read(source: DataSource, notes: Notes) -> Rows:
    notes.unit = "record"
    splits = _load(source, notes)
    if source.part:
        if source.part not in splits:
            raise notes.error(f"there is no split {excerpt(source.part)}. {suggest(source.part, splits)}")
        splits = {source.part: splits[source.part]}
    check_size(notes.name, sum(split.data.nbytes for split in splits.values()))
    rows = Rows("datasets", notes, is_verbatim=True)
    for name, split in splits.items():
        features = {key: kind for key, kind in split.features.items() if type(kind).__name__ not in _MEDIA}
        columns = split.select_columns(list(features)).to_dict()
        classes = [key for key, kind in features.items() if hasattr(kind, "names")]
        if len(splits) > 1 and any(set(columns[key]) == {-1} for key in classes):
            notes.warn(f"the split {excerpt(name)} was left out, as its labels are withheld")
            continue
        for key, kind in features.items():
            columns[key] = [_with_names(value, kind) for value in columns[key]]
        for values in zip(*columns.values(), strict=True):
            rows.add(len(rows.items) + 1, dict(zip(columns, values, strict=True)))
    if len(splits) > 1:
        notes.remark(f"The splits {listed(list(splits))} were read as one; set `part` to read just one.")
    return rows


def _load(source: DataSource, notes: Notes) -> dict[str, Any]:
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


def _with_names(value: Any, feature: Any) -> Any:
    """Class numbers, at any depth, replaced by the names that the data set gives them."""
    if hasattr(feature, "names") and isinstance(value, int):
        return feature.names[value] if 0 <= value < len(feature.names) else None
    if isinstance(value, list):
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
        return [_with_names(item, inner) for item in value]
    if isinstance(value, dict):
        fields = getattr(feature, "feature", feature)
        if isinstance(fields, dict):
            return {key: _with_names(item, fields.get(key)) for key, item in value.items()}
    return value
