"""Leaving out what annotators rejected, ignored or cancelled, which tools export with the rest."""

from fedsim.data import names
from fedsim.data.formats.rows import Rows
from fedsim.data.source import DataSource
from fedsim.data.values import Value, as_name, unpacked

_PRODIGY_ANSWERS = ("accept", "reject", "ignore", None, "")


def drop_withdrawn(rows: Rows, source: DataSource) -> None:
    # In a table of texts and answers alone, the answers are the classes.
    is_prodigy = (
        (rows.is_verbatim or any(names.simple(name) in names.ENTITIES + names.LABEL for name in rows.columns))
        and names.simple(source.label or "") != "answer"
        and all(row.get("answer") in _PRODIGY_ANSWERS for row in rows.items)
    )
    kept = []
    for place, row in zip(rows.places, rows.items, strict=True):
        is_withdrawn = _is_cancelled(row) or (is_prodigy and _is_rejected(row))
        for key in ("annotations", "completions", "spans"):
            if isinstance(items := unpacked(row.get(key)), list):
                row[key] = [item for item in items if not (_is_cancelled(item) or _is_rejected(item))]
                if key != "spans" and items and not row[key]:
                    is_withdrawn = True
                elif len(row[key]) < len(items):
                    rows.notes.warn("a rejected or cancelled annotation was left out", place)
        if is_withdrawn:
            rows.notes.warn("a record that its annotator rejected, ignored or cancelled was left out", place)
        else:
            kept.append((place, row))
    rows.places, rows.items = [place for place, _ in kept], [row for _, row in kept]


def _is_rejected(item: Value) -> bool:
    """In Prodigy's words."""
    return isinstance(item, dict) and item.get("answer") in ("reject", "ignore")


def _is_cancelled(item: Value) -> bool:
    """In Label Studio's words."""
    return isinstance(item, dict) and (
        as_name(item.get("was_cancelled")) == "true" or item.get("last_action") in ("rejected", "skipped")
    )
