"""The start of a command that loads models."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedsim.base.imports import MODEL_LIBRARIES, preload
from fedsim.runtime import fork_server


def load_libraries() -> None:
    preload(*MODEL_LIBRARIES, "fedsim.workflow.audit")


@contextmanager
def fork_server_ahead(will_train: bool = True) -> Iterator[None]:
    """It imports its libraries on another core, while this process imports its own and plans."""
    try:
        if will_train:
            fork_server.start()
        yield
    finally:
        fork_server.stop()
