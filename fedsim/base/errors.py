"""The ways a job can go wrong, and help for misspelt names."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The user's config or files are at fault. Commands exit with 2."""


class RunError(RuntimeError):
    """The job started and could not finish. Commands exit with 1."""


class Refusal(ValueError):
    """Why a client sends no update.

    Args:
        message: Unlike any other error's, it goes to the server, so must hold nothing private.
    """


class GateTripped(Exception):
    """The run finished, and does not pass its gate. Commands exit with 3."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or else all of them."""
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices)
    if close:
        # The most letters in the same places: for "pruning", prune before prompt_tuning.
        likeliest = max(close, key=lambda each: sum(map(str.__eq__, each, name)))
        return f"Did you mean '{likeliest}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There is nothing to choose from."


def describe_failure(error: BaseException) -> str:
    ours = isinstance(error, RunError | InputError | OSError)
    return str(error) if ours else f"The server failed with {type(error).__name__}: {error}"


LESS_MEMORY = "Lower batch_size or max_length, or on a GPU set device=cpu."


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out, on any device.

    It goes by name, since the command line starts without torch.

    Args:
        error: Any exception.
    """
    named = type(error).__name__ in ("MemoryError", "OutOfMemoryError")
    return named or any(
        sign in str(error) for sign in ("can't allocate memory", "CUDA error: out of memory", "_ALLOC_FAILED")
    )
