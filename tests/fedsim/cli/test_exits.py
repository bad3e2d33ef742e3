import subprocess
import sys

import pytest

PROGRAM = """
import signal, time, typer
from fedsim.cli.exits import run_command

class Finalised:
    def __del__(self):
        {finaliser}

def work():
    try:
        Finalised()
        time.sleep({seconds})
        print("went on")
    finally:
        signal.raise_signal(signal.{second})
        print("cleaned up")

app = typer.Typer()
app.command()(work)
run_command(app)
"""


def run(**parts):
    command = [sys.executable, "-c", PROGRAM.format(**parts)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupt_that_lands_in_a_finaliser_still_ends_the_command(name):
    done = run(finaliser=f"signal.raise_signal(signal.{name})", seconds=20, second=name)
    assert (done.returncode, done.stdout) == (130, "cleaned up\n")
    assert done.stderr.count("Interrupted") == 1 and "Traceback" not in done.stderr


def test_another_error_in_a_finaliser_is_shown_and_ends_nothing():
    done = run(finaliser="raise ValueError('spilt')", seconds=0.3, second="SIGCHLD")
    assert done.returncode == 0 and "ValueError: spilt" in done.stderr
