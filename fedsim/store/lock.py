"""One writer at a time in a folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedsim.base.errors import InputError


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock is on the folder itself and ends with the process, so a killed run leaves none behind."""
    try:
        handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise InputError(f"Cannot open the folder {folder}: {error.strerror}.") from error
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another fedsim is writing to {folder}. Wait for it to end, or choose another folder."
            ) from None
        except OSError:
            # Some network file systems lock only what is open for writing, which a folder cannot be.
            os.close(handle)
            handle = os.open(folder / ".lock", os.O_WRONLY | os.O_CREAT, 0o600)
            fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(handle)
