"""From exceptions to one message and an exit code."""

import io
import signal
import sys
import threading
from types import FrameType

import typer

from fedsim.base import terminal
from fedsim.base.errors import LESS_MEMORY, GateTripped, InputError, RunError, is_out_of_memory

FAILED, BAD_INPUT, TRIPPED, INTERRUPTED = 1, 2, 3, 130


def _interrupt(number: int, frame: FrameType | None) -> None:
    terminal.say("Interrupted. What was finished stays in the folder, and --resume goes on from it.")
    _unwind(number, frame)


def _unwind(number: int, frame: FrameType | None) -> None:
    # A second Ctrl-C must not cut short the ending of the run's processes.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def _repeat_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops what is raised in a finaliser, and the run would go on with its signals ignored."""
    if lost.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(lost)
        return
    signal.signal(signal.SIGTERM, _unwind)
    # Raise it later: inside this hook it would be dropped again.
    threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM)).start()


def run_command(app: typer.Typer) -> None:
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    sys.unraisablehook = _repeat_lost_interrupt
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Chinese text must not end a run on a terminal that cannot show it.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (InputError, RunError, OSError) as error:
        terminal.say(f"Error: {error}", "red")
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
    except GateTripped as error:
        terminal.say(str(error), "red")
        sys.exit(TRIPPED)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        terminal.say(f"Error: it ran out of memory. {LESS_MEMORY}", "red")
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
