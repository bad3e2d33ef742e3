"""Files that appear whole or not at all, and carry the format's version."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.base.errors import InputError, Refusal

if TYPE_CHECKING:
    from fedsim.base.tensors import Tensors

FORMAT = 4
_PARTIAL = ".partial"


class _WriteError(OSError, Refusal):
    """Its message holds only a file's name and the system's reason, so a client may pass it on."""


@contextmanager
def atomically(path: Path, durable: bool = False) -> Iterator[Path]:
    """A temporary file that becomes `path` if the block succeeds. A durable one outlasts a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    # A folder, since safetensors makes a temporary file of its own beside the one that it is given.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".", suffix=_PARTIAL) as scratch:
        temporary = Path(scratch, "file")
        yield temporary
        temporary.chmod(0o600)
        if durable:
            sync(temporary)
        temporary.replace(path)
    if durable:
        sync(path.parent)


def sync(*paths: Path) -> None:
    """Wait until these files, or these folders' lists of names, are on the disk."""
    for path in paths:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def remove_partial_files(folder: Path) -> None:
    """What killed writers left behind."""
    for leftover in list(folder.rglob(f".*{_PARTIAL}")):
        shutil.rmtree(leftover, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path, durable=True) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, fields: Mapping[str, object], indent: int | None = None) -> None:
    text = json.dumps({"format": FORMAT, **fields}, ensure_ascii=False, allow_nan=False, indent=indent)
    write_text(path, text + "\n")


def read_json(path: Path) -> dict[str, Any]:
    return read_with_format(path)[1]


def read_with_format(path: Path) -> tuple[int, dict[str, Any]]:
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
    return version, fields


def write_tensors(path: Path, tensors: "Tensors", **metadata: str) -> None:
    """Write a safetensors file, whole or not at all.

    Args:
        path, tensors, metadata: The file, its content, and texts for its header.
    """
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with atomically(path) as temporary:
        flat = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        try:
            save_file(flat, temporary, metadata={"fedsim_format": str(FORMAT), **metadata})
        except SafetensorError as error:
            raise _WriteError(f"Cannot write {path}: {error}") from error


def read_tensors(path: Path) -> "Tensors":
    """Read a safetensors file.

    Args:
        path: `InputError` if missing or damaged.
    """
    with open_tensors(path) as stored:
        return {name: stored.get_tensor(name) for name in stored.offset_keys()}


def read_metadata(path: Path) -> dict[str, str]:
    """It reads only the header, and still notices a truncated file."""
    with open_tensors(path) as stored:
        return stored.metadata() or {}


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as stored:
            yield stored
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing, truncated or not a safetensors file: {error}") from error
