"""What a client that fails tells the server. An error's message may quote a record, so it stays in a log."""

import os
import traceback
from datetime import datetime
from pathlib import Path

from fedsim.base.errors import LESS_MEMORY, Refusal, is_out_of_memory
from fedsim.base.terminal import printable
from fedsim.defense.hooks import DefenseError


def report_failure(error: BaseException, stage: str, client: str, log: Path) -> str:
    """Log the error whole, and return a reason that holds only its kind and its place."""
    cause = error.cause if isinstance(error, DefenseError) else error
    blamed = f"the defense '{error.name}' stopped it: " if isinstance(error, DefenseError) else ""
    if isinstance(cause, Refusal):
        return f"{blamed}{cause}"
    if is_out_of_memory(cause):
        reason = f"{blamed}it ran out of memory. {LESS_MEMORY}"
    else:
        reason = f"{blamed or f'{stage} raised '}{_kind_and_place(cause)}."
    try:
        append_to_log(log, f"{client}, {stage}", error)
    except OSError as unwritten:
        return f"{reason} Its log {log} cannot be written: {unwritten.strerror}."
    return f"{reason} The message and the traceback are on the client, in {log}"


def _kind_and_place(error: BaseException) -> str:
    kind = type(error).__name__
    if isinstance(error, OSError) and isinstance(error.errno, int):
        kind += f" ({os.strerror(error.errno)})"
    frames = traceback.extract_tb(error.__traceback__)
    return f"{kind} at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else kind


def append_to_log(log: Path, who: str, error: BaseException) -> None:
    heading = f"{datetime.now():%Y-%m-%d %H:%M:%S} {who}"
    log.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    log.touch(mode=0o600)
    with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(printable("".join([heading, "\n", *traceback.format_exception(error), "\n"])))
