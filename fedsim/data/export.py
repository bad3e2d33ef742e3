"""Writing records as plain JSON Lines."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedsim.base.errors import InputError
from fedsim.base.files import atomically
from fedsim.data.records import Record
from fedsim.data.units import COUNTED_DIFFERENTLY


def check_target(path: Path, force: bool) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_file():
        raise InputError(f"{path} is a folder or a device. Name a file to write to.")
    if not force:
        raise InputError(f"{path} exists already. Choose another name, or add --force to replace it.")


def write_records(records: Iterable[Record], path: Path, with_persons: bool = False) -> None:
    """The file appears whole or not at all, and only its owner can read it: the text is private."""
    try:
        with atomically(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(_as_line(record, with_persons) for record in records)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def text_fields(record: Record) -> dict[str, Any]:
    if record.turns:
        return {
            "messages": [
                {"role": role, "content": record.text[start:end]} for start, end, role in record.turns
            ]
        }
    return dict(zip(("text", "text_pair"), record.parts, strict=False))


def _as_line(record: Record, with_person: bool) -> str:
    left_out = ("text", "turns", "id", "person")
    fields = {key: value for key, value in record.to_json().items() if key not in left_out}
    fields = text_fields(record) | fields | ({"person": record.person} if with_person else {})
    # Beside an emoji or CRLF, or in a pair, offsets alone may not show how they count.
    if "text_pair" in fields or COUNTED_DIFFERENTLY.search(record.text):
        for span in (*fields["entities"], *fields.get("sensitive", ())):
            span["text"] = record.text[span["start"] : span["end"]]
    line = json.dumps(fields, ensure_ascii=False)
    # Valid in JSON as they are, but some readers would break the line at them.
    for separator in "\x85\u2028\u2029":
        line = line.replace(separator, f"\\u{ord(separator):04x}")
    return line + "\n"
