"""Files that appear whole or not at all, and carry the format's version."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.tensors import Tensors

FORMAT = 1


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A temporary file that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".partial")
    os.close(handle)
    try:
        yield Path(name)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, fields: dict[str, Any], indent: int | None = None) -> None:
    text = json.dumps({"format": FORMAT, **fields}, ensure_ascii=False, allow_nan=False, indent=indent)
    write_text(path, text + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    version = fields.pop("format", None) if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by fedsim: it states no format version.")
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this fedsim reads up to {FORMAT}. Upgrade fedsim."
        )
    return fields


def write_tensors(path: Path, tensors: "Tensors") -> None:
    from safetensors.torch import save_file

    with atomically(path) as temporary:
        flat = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        save_file(flat, temporary, metadata={"fedsim_format": str(FORMAT)})


def read_tensors(path: Path) -> "Tensors":
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing, truncated or not a safetensors file: {error}") from error
