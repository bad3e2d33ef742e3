"""One run is cut short in every way, on Ray and on real processes, and ends as an undisturbed one does."""

import contextlib
import os
import shutil
import signal
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from fedsim import InputError, RunError, run
from fedsim.base.files import read_json
from fedsim.runtime.keys import write_node_key
from tests.experiments.running import (
    assert_same_run,
    command,
    free_port,
    is_alive,
    require,
    results,
    script,
    started,
    wait_until,
    write_config,
)
from tests.grid import InProcessGrid, run_job
from tests.helpers import ROOT

TRAPS = """
import os, time
from pathlib import Path
from fedsim import Attack, Reconstruction

HERE = Path(__file__).parent

def hang_if(place):
    with (HERE / "visits").open("a") as visits:
        print(place, file=visits)
    if (HERE / "trap").exists() and (HERE / "trap").read_text() == place:
        (HERE / "environment").write_text(" ".join(os.environ))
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
WITHOUT_RAY = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from fedsim.cli.main import main
from tests.grid import without_ray

with without_ray():
    main()
"""
RESUME = "run", "config.yaml", "--out", "run", "--resume"


def settings(folder):
    clients = {"a": {"path": "builtin:medical", "defenses": ["dp_sgd", f"{folder}/traps.py:trap"]}}
    return {
        "clients": {**clients, "b": "builtin:legal"},
        "rounds": 3,
        "dropout": True,
        "split": [96, 2, 2],
        "server": {"lr": 1e-3},
        "capture": {"rounds": [2, 3]},
        "attacks": ["token_set", f"{folder}/traps.py:Trap"],
        "control": False,
    }


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survival")
    (folder / "traps.py").write_text(TRAPS)
    run_job(folder / "whole", **settings(folder))
    return folder


@pytest.fixture
def folder(undisturbed):
    """With the undisturbed run in `whole`, and no other."""
    write_config(undisturbed, **settings(undisturbed))
    shutil.rmtree(undisturbed / "run", ignore_errors=True)
    for name in ("visits", "hanging", "trap"):
        (undisturbed / name).unlink(missing_ok=True)
    return undisturbed


def finish(folder, **changes):
    run_job(folder / "run", resume=True, **{**settings(folder), **changes})
    assert_same_run(folder / "whole", folder / "run", atol=1e-5)


def hanging(folder):
    """The process that is in the trap, once one is."""
    return (folder / "hanging").exists() and psutil.Process(int((folder / "hanging").read_text()))


def check_ending(folder, processes, output, killed=False):
    wait_until(lambda: not any(map(is_alive, processes)), 30 * killed)
    assert killed or not list((folder / "run").rglob(".*"))
    assert "Traceback" not in output
    for name in ("hanging", "trap"):
        (folder / name).unlink(missing_ok=True)


def signalled(folder, place, number, first=lambda: None, program=("fedsim",)):
    """The exit code and output of a command that gets a signal at `place`, as a terminal sends Ctrl-C."""
    (folder / "trap").write_text(place)
    with started(folder, *program, *RESUME) as job:
        wait_until(lambda: hanging(folder) or job.poll() is not None, 300)
        assert job.poll() is None, (folder / "job.log").read_text()
        processes = psutil.Process(job.pid).children(recursive=True)
        first()
        os.killpg(job.pid, number)
        code = job.wait(200)
    output = (folder / "job.log").read_text()
    check_ending(folder, processes, output, killed=number == signal.SIGKILL)
    return code, output


def failed(folder, place, fault, find=hanging, real=True):
    """The output of a run that must fail after `fault` has been called on the process that `find` gives."""
    (folder / "trap").write_text(place)
    earlier, ended = set(psutil.Process().children(recursive=True)), threading.Event()

    def watch():
        try:
            wait_until(lambda: ended.is_set() or find(folder), 300)
            processes = set(psutil.Process().children(recursive=True)) - earlier
            if not ended.is_set():
                fault(find(folder))
            return processes
        except BaseException:
            (folder / "trap").unlink(missing_ok=True)
            raise

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            done = command(folder, "fedsim", *RESUME, real=real)
        finally:
            ended.set()
    check_ending(folder, watching.result(), done.stderr)
    assert done.returncode == 1, done.stderr
    return done.stderr


def test_signals(folder):
    def second_writer():
        with pytest.raises(InputError, match="Another fedsim is writing"):
            run(out=folder / "run", resume=True)

    code, output = signalled(folder, "round 2", signal.SIGINT, second_writer)
    assert code == 130
    assert results(folder / "run")["status"] == "interrupted"
    assert "--resume" in output
    assert signalled(folder, "round 3", signal.SIGKILL)[0] == -signal.SIGKILL
    assert signalled(folder, "attack b 2", signal.SIGTERM, program=("python", "-c", WITHOUT_RAY))[0] == 130
    assert signalled(folder, "attack b 3", signal.SIGKILL)[0] == -signal.SIGKILL
    # From the stored config alone.
    done = command(folder, "fedsim", "run", "--out", "run", "--resume")
    assert done.returncode == 0, done.stderr
    assert_same_run(folder / "whole", folder / "run", atol=1e-5)
    # Only what was under way at a signal is done twice.
    assert (folder / "visits").read_text().splitlines() == [
        *(f"round {number}" for number in (1, 2, 2, 3, 3)),
        *(f"attack {place}" for place in ("a 2", "b 2", "b 2", "a 3", "b 3", "b 3")),
    ]


class LosingAReply(InProcessGrid):
    def deliver(self, message):
        reply = super().deliver(message)
        if message.metadata.message_type != "train" or message.content["config"]["server-round"] < 3:
            return reply
        return None if message.metadata.dst_node_id == min(self.contexts) else reply


def test_a_dead_actor_and_a_client_that_never_replies(folder, warm_forks):
    assert "the Ray actor that ran it died" in failed(folder, "round 2", psutil.Process.kill)
    impatient = {**settings(folder), "server": {"lr": 1e-3, "timeout": 1}}
    with pytest.raises(RunError, match="Client 'a' sent nothing, because no reply came for 1 s"):
        run_job(folder / "run", LosingAReply, resume=True, **impatient)
    assert read_json(folder / "run/state/memory/a.json")["privacy"]["steps"] == 3
    finish(folder)


@pytest.fixture
def small_disk(folder):
    (folder / "run").mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", folder / "run"])
    require(mounted.returncode == 0, "the right to mount a small file system")
    yield folder / "run"
    subprocess.run(["umount", "--lazy", folder / "run"], check=True)


def test_a_full_disk(folder, small_disk):
    def fill(process):
        with (small_disk / "ballast").open("wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(small_disk).free)
        (folder / "trap").unlink()

    assert "The disk is full" in failed(folder, "round 2", fill, real=False)
    (small_disk / "ballast").unlink()
    finish(folder)


def descendant(program):
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if program in " ".join(process.cmdline()):
                return process
    return None


def flag(process, name):
    return next(part.partition("=")[2] for part in process.cmdline() if part.startswith(f"--{name}="))


def test_the_superlink_a_supernode_and_a_client_die_and_a_stranger_cannot_join(tmp_path, warm_forks):
    def try_to_join_then_kill_the_node(client):
        node = descendant("flower-supernode")
        assert {"FEDSIM_RUN_FOLDER", "FEDSIM_CONTROL_TOKEN"}.isdisjoint(
            [*client.environ(), *(tmp_path / "environment").read_text().split()]
        )
        write_node_key(tmp_path / "stranger.key")
        known = [f"--{name}={flag(node, name)}" for name in ("superlink", "root-certificates")]
        for key in ([], ["--auth-supernode-private-key=stranger.key"]):
            own = [f"--port={free_port()}", "--isolation=process", "--max-retries=1"]
            done = script(tmp_path, "flower-supernode", *known, *key, *own)
            assert done.returncode != 0, done.stderr
            assert "SuperNode ID" not in done.stderr + done.stdout
            assert ("Failed to activate" if key else "must be registered") in done.stderr
        trust = ssl.create_default_context(cafile=flag(node, "root-certificates"))
        for login in ({}, {"authorization": "Bearer guess"}):
            address = f"https://{flag(node, 'superlink')}/v1/control/start-run"
            assert httpx.post(address, headers=login, verify=trust, trust_env=False).status_code == 401
        node.kill()

    # Flower starts a process for every message, so this run has few.
    (tmp_path / "traps.py").write_text(TRAPS)
    job = {**settings(tmp_path), "rounds": 1, "capture": {"rounds": [1]}}
    del job["clients"]["b"]
    run_job(tmp_path / "whole", **job)
    write_config(tmp_path, **job, runtime="processes")

    def link_once_submitted(folder):
        return descendant("flwr-serverapp") and descendant("fedsim.runtime.superlink")

    assert "The SuperLink was killed" in failed(tmp_path, "", psutil.Process.kill, link_once_submitted)
    assert "The SuperNode of 'a' was killed" in failed(tmp_path, "round 1", try_to_join_then_kill_the_node)
    assert "Client 'a' sent nothing" in failed(tmp_path, "round 1", psutil.Process.kill)
    finish(tmp_path, **job)
