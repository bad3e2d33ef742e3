"""One run is cut short in every way, on Ray and on real processes, and ends as an undisturbed one does."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest

from fedsim import InputError, run
from fedsim.base.files import read_json
from fedsim.runtime.keys import write_node_key
from tests.experiments.running import (
    assert_same_run,
    free_port,
    is_alive,
    results,
    script,
    started,
    wait_until,
    write_config,
)
from tests.grid import run_job

TRAPS = """
import os, time
from pathlib import Path
from fedsim import Attack, Reconstruction

HERE = Path(__file__).parent

def hang_if(place):
    with (HERE / "visits").open("a") as visits:
        print(place, file=visits)
    if (HERE / "trap").exists() and (HERE / "trap").read_text() == place:
        (HERE / "pid").write_text(str(os.getpid()))
        (HERE / "pid").rename(HERE / "hanging")
        while (HERE / "trap").exists():
            time.sleep(0.1)

def trap(message, context, call_next):
    # After training, so that the privacy budget has been charged for the round.
    reply = call_next(message, context)
    hang_if(f"round {message.content['config']['server-round']}")
    return reply

class Trap(Attack):
    def reconstruct(self, observation, context):
        hang_if(f"attack {observation.client} {observation.round}")
        return Reconstruction(texts=["the patient"])
"""


def settings(folder):
    (folder / "traps.py").write_text(TRAPS)
    clients = {"a": {"path": "builtin:medical", "defenses": ["dp_sgd", f"{folder}/traps.py:trap"]}}
    return {
        "clients": {**clients, "b": "builtin:legal"},
        "rounds": 3,
        "dropout": True,
        "server": {"lr": 1e-3},
        "capture": {"rounds": [2, 3]},
        "attacks": ["token_set", f"{folder}/traps.py:Trap"],
        "control": False,
    }


@pytest.fixture
def folder(tmp_path):
    """With the undisturbed run in `whole`."""
    run_job(tmp_path / "whole", **settings(tmp_path))
    write_config(tmp_path, **settings(tmp_path))
    (tmp_path / "visits").unlink()
    return tmp_path


def cut_short(folder, place, blow, *flags, prefix=()):
    """Run until `place`, call `blow(job, hanging process)`, and return the exit code and the output."""
    (folder / "trap").write_text(place)
    with started(folder, *prefix, "fedsim", "run", "config.yaml", "--out", "run", "--resume", *flags) as job:
        wait_until(lambda: (folder / "hanging").exists() or job.poll() is not None, 300)
        assert job.poll() is None, (folder / "job.log").read_text()
        processes = psutil.Process(job.pid).children(recursive=True)
        blow(job, psutil.Process(int((folder / "hanging").read_text())))
        code = job.wait(200)
    killed = code == -signal.SIGKILL
    wait_until(lambda: not any(map(is_alive, processes)), 30 * killed)
    assert killed or not list((folder / "run").rglob(".*"))
    (folder / "hanging").unlink()
    (folder / "trap").unlink(missing_ok=True)
    output = (folder / "job.log").read_text()
    assert "Traceback" not in output
    return code, output


def finish(folder):
    done = script(folder, "fedsim", "run", "--out", "run", "--resume")
    assert done.returncode == 0, done.stderr
    assert_same_run(folder / "whole", folder / "run", atol=1e-5)
    return (folder / "visits").read_text().splitlines()


def finish_here(folder):
    run_job(folder / "run", resume=True, **settings(folder))
    assert_same_run(folder / "whole", folder / "run", atol=1e-5)


def to_group(number):
    # As a terminal sends Ctrl-C.
    return lambda job, hanging: os.killpg(job.pid, number)


def test_signals(folder):
    def second_writer_then_ctrl_c(job, hanging):
        with pytest.raises(InputError, match="Another fedsim is writing"):
            run(out=folder / "run", resume=True)
        os.killpg(job.pid, signal.SIGINT)

    code, output = cut_short(folder, "round 2", second_writer_then_ctrl_c)
    assert (code, results(folder / "run")["status"], "--resume" in output) == (130, "interrupted", True)
    assert cut_short(folder, "round 3", to_group(signal.SIGKILL))[0] == -signal.SIGKILL
    assert cut_short(folder, "attack b 2", to_group(signal.SIGTERM))[0] == 130
    assert cut_short(folder, "attack b 3", to_group(signal.SIGKILL))[0] == -signal.SIGKILL
    # Only what was under way at a blow is done twice.
    assert finish(folder) == [
        *(f"round {number}" for number in (1, 2, 2, 3, 3)),
        *(f"attack {place}" for place in ("a 2", "b 2", "b 2", "a 3", "b 3", "b 3")),
    ]


@pytest.mark.slow
def test_a_dead_actor_and_a_client_that_hangs(folder):
    code, output = cut_short(folder, "round 2", lambda job, hanging: hanging.kill())
    assert (code, "the Ray actor that ran it died" in output) == (1, True), output
    code, output = cut_short(folder, "round 3", lambda *_: None, "--set", "server.timeout=40")
    assert (code, "'a'" in output, "no reply came for 40 s" in output) == (1, True, True), output
    assert read_json(folder / "run/state/memory/a.json")["privacy"]["steps"] == 3
    finish_here(folder)


@pytest.fixture
def small_disk(folder):
    (folder / "run").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", folder / "run"]).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield folder / "run"
    subprocess.run(["umount", "--lazy", folder / "run"], check=True)


@pytest.mark.slow
def test_a_full_disk(folder, small_disk):
    def fill(job, hanging):
        with (small_disk / "ballast").open("wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(small_disk).free)
        (folder / "trap").unlink()

    code, output = cut_short(folder, "round 2", fill)
    assert (code, "The disk is full" in output) == (1, True), output
    (small_disk / "ballast").unlink()
    finish_here(folder)


def named(job, program):
    family = psutil.Process(job.pid).children(recursive=True)
    return next(each for each in family if program in " ".join(each.cmdline()[:2]))


def flag(process, name):
    return next(part.partition("=")[2] for part in process.cmdline() if part.startswith(f"--{name}="))


@pytest.mark.slow
def test_a_supernode_and_the_superlink_die_and_a_stranger_cannot_join(folder):
    def try_to_join_then_kill_a_node(job, hanging):
        node = named(job, "flower-supernode")
        assert "FEDSIM_RUN_FOLDER" not in hanging.environ()
        write_node_key(folder / "stranger.key")
        known = [f"--{name}={flag(node, name)}" for name in ("superlink", "root-certificates")]
        for key in ([], ["--auth-supernode-private-key=stranger.key"]):
            own = [f"--port={free_port()}", "--isolation=process", "--max-retries=1"]
            done = script(folder, "flower-supernode", *known, *key, *own)
            assert (done.returncode != 0, "SuperNode ID" in done.stderr + done.stdout) == (True, False), (
                done.stderr
            )
            assert ("Failed to activate" if key else "must be registered") in done.stderr
        node.kill()

    processes = "--set", "runtime=processes"
    code, output = cut_short(folder, "round 2", try_to_join_then_kill_a_node, *processes)
    assert (code, "The SuperNode of 'a' was killed" in output) == (1, True), output
    code, output = cut_short(
        folder, "round 2", lambda job, _: named(job, "flower-superlink").kill(), *processes
    )
    assert (code, "The SuperLink was killed" in output) == (1, True), output
    code, output = cut_short(folder, "round 2", lambda job, hanging: hanging.kill(), *processes)
    assert (code, "Client 'a' sent nothing" in output) == (1, True), output
    finish_here(folder)
