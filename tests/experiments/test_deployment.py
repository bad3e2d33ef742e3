"""From a job's config to a trained model, with the exported README's commands on real processes and TLS."""

import contextlib
import json
import os
import socket
import subprocess

import pytest
import transformers
import yaml
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from fedsim.base.telemetry import NO_TELEMETRY
from fedsim.data.synthetic import generate
from fedsim.runtime.keys import write_node_key, write_tls_files
from fedsim.runtime.processes import put_commands_on_path
from fedsim.study.recommend.candidates import shipped_candidates
from tests.experiments.running import command, free_port, results, wait_until
from tests.helpers import TINY, write_records

CLIENTS = ("north", "south")
DOMAINS = ("medical", "legal")


@contextlib.contextmanager
def federation(folder, python):
    """A SuperLink, and a SuperNode for each client. Yields a function that runs `flwr`."""
    put_commands_on_path(folder / "bin", python)
    write_tls_files(folder, "127.0.0.1")
    port, started = free_port(), []
    link, agreed = f"127.0.0.1:{port}", folder / "project/federation/config.yaml"
    (folder / "flwr").mkdir()
    (folder / "flwr/config.toml").write_text(
        f'[superlink.lab]\naddress = "{link}"\nroot-certificates = "{folder}/ca.crt"\n'
    )

    def start(home, *arguments):
        quick = {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25", "HF_HUB_OFFLINE": "1", "no_proxy": "*"}
        env = {**os.environ, **NO_TELEMETRY, **quick, "FLWR_HOME": str(folder / home)}
        with (folder / f"{home}.log").open("a") as log:
            started.append(subprocess.Popen(arguments, cwd=folder, env=env, stdout=log, stderr=log))
        return started[-1]

    def flwr(*arguments):
        assert start("flwr", "flwr", *arguments).wait(300) == 0, (folder / "flwr.log").read_text()

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        tls = ["--ssl-ca-certfile=ca.crt", "--ssl-certfile=server.crt", "--ssl-keyfile=server.key"]
        start(
            "link", "flower-superlink", "--host=127.0.0.1", f"--port={port}", "--enable-supernode-auth", *tls
        )
        wait_until(is_up, 120)
        for name in CLIENTS:
            public = write_node_key(folder / f"{name}.key")
            (folder / f"{name}.pub").write_bytes(public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
            flwr("supernode", "register", f"{name}.pub", "lab")
            own = f'data="{folder}/{name}.jsonl" ledger="{folder}/ledger-{name}"'
            start(
                name,
                "flower-supernode",
                *(f"--superlink={link}", "--root-certificates=ca.crt", f"--port={free_port()}"),
                f"--auth-supernode-private-key={name}.key",
                f'--node-config=client="{name}" {own} config="{agreed}"',
            )
        yield flwr
    finally:
        # The fork server ends each one's descendants.
        for process in reversed(started):
            process.terminate()
            process.wait()


def fedsim_command(folder, *arguments):
    done = command(folder, "fedsim", *arguments)
    assert done.returncode == 0, done.stderr
    return done


def test_the_whole_way(tmp_path, warm_forks, in_process, monkeypatch):
    records = [record for domain in DOMAINS for record in generate(domain, "en", 0).train]
    *owned, unused = (records[place::3] for place in range(3))
    for name, own in zip((*CLIENTS, "unused"), (*owned, unused), strict=True):
        write_records(tmp_path / f"{name}.jsonl", own)
    job = {
        "model": TINY,
        "task": "classification",
        "clients": {name: f"{name}.jsonl" for name in CLIENTS},
        "split": [3, 1, 0],
        "max_length": 16,
        "rounds": 1,
        "attacks": [],
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    # One candidate and no plot, to save time.
    monkeypatch.setattr("fedsim.study.recommend.choice.PLOTTED_LIMITS", ())
    monkeypatch.setattr("fedsim.study.recommend.command.shipped_candidates", lambda: shipped_candidates()[:1])
    fedsim_command(tmp_path, "recommend", "job.yaml", "--out", "advice")
    (advised,) = yaml.safe_load((tmp_path / "advice/recommended.yaml").read_text())["defenses"]

    fedsim_command(
        tmp_path, "export", "advice/recommended.yaml", "--set", "split=[1,0,0]", "--out", "project"
    )
    monkeypatch.setenv("PATH", os.environ["PATH"])
    with federation(tmp_path, warm_forks) as flwr:
        flwr("run", "project", "lab", "--stream", "--run-config", f'out="{tmp_path}/served"')
    assert (tmp_path / "served/model").exists(), (tmp_path / "flwr.log").read_text()
    for name in CLIENTS:
        account = json.loads((tmp_path / f"ledger-{name}/{name}.json").read_text())["privacy"]
        assert account["epsilon"] == pytest.approx(advised["target_epsilon"], abs=0.02)

    classify = transformers.pipeline("text-classification", str(tmp_path / "served/model"))
    answers = classify([record.text for record in unused], truncation=True)
    correct = sum(answer["label"] == record.label for answer, record in zip(answers, unused, strict=True))
    assert correct > 0.75 * len(unused)

    files = ["--trained", "north.jsonl", "--unused", "unused.jsonl"]
    fedsim_command(tmp_path, "audit-model", "served/model", "--base", TINY, *files, "--out", "audit")
    (test,) = results(tmp_path / "audit")["attacks"]
    assert test["status"] == "ok"
    assert test["membership"]["auc"] < 0.7
