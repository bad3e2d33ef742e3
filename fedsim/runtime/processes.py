"""A real SuperLink and one SuperNode for each client, on loopback, supervised by a child process."""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import socket
import ssl
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import httpx

from fedsim.base.errors import RunError
from fedsim.flower import private
from fedsim.runtime.child import Parent, describe_exit
from fedsim.runtime.environment import CONTROL_TOKEN, RUN_FOLDER
from fedsim.runtime.keys import write_node_key, write_tls_files
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress, ServerPlan

_HOST = "127.0.0.1"
_START_SECONDS = 120
_SUBMITTER, _CLI_HOME = "The ServerApp", "flwr-cli"
_FLOWER_COMMANDS = "flower-supernode", "flower-superexec", "flwr", "flwr-serverapp", "flwr-clientapp"
# Flower moves arrays in chunks of some megabytes, which glibc would otherwise keep once they are freed.
_RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
_POLLING = {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25"}
# The bundle only names the installed app.
_PROJECT = """
[project]
name = "fedsim-run"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedsim"
[tool.flwr.app.components]
serverapp = "fedsim_run:server_app"
clientapp = "fedsim_run:client_app"
"""
_MODULE = """
from {app} import client_app, server_app
__all__ = ["client_app", "server_app"]
"""


def serve(parent: Parent, scratch: Path, app: str, threads: int, gpus: int, verbose: bool) -> None:
    # Flower's HTTP client would send even loopback traffic to a proxy.
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = "*"
    # Where Flower's commands, here and in `flwr run`, keep the login. It is read when they are imported.
    os.environ["FLWR_HOME"] = str(scratch / _CLI_HOME)
    put_commands_on_path(scratch / "bin", parent.python)
    parent.serve(
        lambda folder: Deployment(scratch, RunFolder(Path(folder)), parent.python, verbose).run(
            app, threads, gpus
        )
    )


def put_commands_on_path(folder: Path, python: Sequence[str]) -> None:
    """Flower starts a process for every message, by its command's name. These scripts make that a fork."""
    installed = sysconfig.get_path("scripts")
    os.environ["PATH"] = os.pathsep.join([installed, os.environ.get("PATH", "")])
    folder.mkdir()
    for name in _FLOWER_COMMANDS:
        command = shlex.join([*python, shutil.which(name) or name])
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o700)
    os.environ["PATH"] = os.pathsep.join([str(folder), os.environ["PATH"]])


def node_settings(index: int, threads: int, gpus: int) -> dict[str, str]:
    """The environment that gives a node its cores, and its own GPU as far as there are enough."""
    settings = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        settings["CUDA_VISIBLE_DEVICES"] = (
            visible.split(",")[index % gpus].strip() if visible else str(index % gpus)
        )
    return settings


class Deployment:
    def __init__(self, scratch: Path, folder: RunFolder, python: Sequence[str], verbose: bool) -> None:
        self.scratch, self.folder, self.python, self.verbose = scratch, folder, python, verbose
        self.authority = scratch / "ca.crt"
        self._processes: dict[str, tuple[subprocess.Popen[bytes], Path]] = {}
        # For each process that the run can do without, what to do when it has ended.
        self._dispensable: dict[str, Callable[[], None]] = {}

    def run(self, app: str, threads: int, gpus: int) -> None:
        plan, token = ServerPlan.load(self.folder.server_plan), secrets.token_hex(32)
        write_tls_files(self.scratch, _HOST)
        link, *ports = _free_ports(1 + len(plan.clients))
        address, flags = (
            f"{_HOST}:{link}",
            ["--enable-supernode-auth", "--disable-runtime-dependency-installation"],
        )
        command = [*self.python, "-m", "fedsim.runtime.superlink", *flags]
        self._start_with_executor(
            "The SuperLink", command, link, {RUN_FOLDER: str(self.folder.path)}, {CONTROL_TOKEN: token}
        )
        (self.scratch / _CLI_HOME).mkdir(exist_ok=True)
        private.OidcCliPlugin(address).store_tokens(private.AccountAuthCredentials(token, token))
        self._wait(lambda: self._is_up(address), _START_SECONDS)
        connection = private.SuperLinkConnection(
            name="run", address=address, root_certificates=str(self.authority)
        )
        with contextlib.closing(private.init_http_client_from_connection(connection)) as control:
            for index, (name, port) in enumerate(zip(plan.clients, ports, strict=True)):
                key, earlier = self.scratch / f"node-{index}.key", set(self._processes)
                public_key = private.public_key_to_bytes(write_node_key(key))
                node = control.RegisterNode(private.RegisterNodeRequest(public_key=public_key)).node_id
                self._start_node(index, name, address, port, key, node_settings(index, threads, gpus))
                if plan.server.min_clients:
                    own = self._processes.keys() - earlier
                    self._dispensable |= dict.fromkeys(
                        own, partial(self._drop_node, control.UnregisterNode, node, own)
                    )
            self._submit(app, address)
            self._wait(self._has_finished)

    def _drop_node(self, unregister: Callable[[object], object], node: int, names: Iterable[str]) -> None:
        """The server then need not wait for the node's heartbeat to run out."""
        for who in names:
            self._processes.pop(who)[0].kill()
        unregister(private.UnregisterNodeRequest(node_id=node))

    def _start_node(
        self, index: int, name: str, link: str, port: int, key: Path, settings: Mapping[str, str]
    ) -> None:
        # Links with plain names, since Flower's parser has no way to escape a quote in a path.
        own = {"plan": self.folder.client_plan(index), "out": self.folder.path}
        for kind, target in own.items():
            (self.scratch / f"node-{index}-{kind}").symlink_to(target)
        command = [
            "flower-supernode",
            f"--superlink={link}",
            f"--root-certificates={self.authority}",
            f"--auth-supernode-private-key={key}",
            "--node-config=" + " ".join(f'{kind}="{self.scratch}/node-{index}-{kind}"' for kind in own),
        ]
        self._start_with_executor(f"The SuperNode of '{name}'", command, port, settings)

    def _start_with_executor(
        self,
        who: str,
        command: list[str],
        port: int,
        settings: Mapping[str, str],
        own: Mapping[str, str] | None = None,
    ) -> None:
        """Left to Flower, the executor would leave our session, and any local user could claim its tasks.

        `settings` are for the executor's environment, and `own` for the command's.
        """
        secret, home = self.scratch / f"{port}.secret", {"FLWR_HOME": str(self.scratch / f"flwr-{port}")}
        secret.write_text(secrets.token_hex(32))
        shared = f"--superexec-auth-secret-file={secret}"
        tls = {"ca-certfile": "ca.crt", "certfile": "server.crt", "keyfile": "server.key"}
        listening = [
            f"--host={_HOST}",
            f"--port={port}",
            *(f"--ssl-{key}={self.scratch / tls[key]}" for key in tls),
        ]
        self._start(who, [*command, *listening, "--isolation=process", shared], {**home, **(own or {})})
        executor = [
            "flower-superexec",
            f"--runtime-api-address={_HOST}:{port}",
            f"--root-certificates={self.authority}",
        ]
        self._start(f"{who}: its executor", [*executor, shared], {**home, **settings})

    def _submit(self, app: str, address: str) -> None:
        project, home = self.scratch / "app", self.scratch / _CLI_HOME
        project.mkdir()
        (project / "pyproject.toml").write_text(_PROJECT)
        (project / "fedsim_run.py").write_text(_MODULE.format(app=app))
        (home / "config.toml").write_text(
            f'[superlink]\ndefault = "run"\n[superlink.run]\naddress = "{address}"\n'
            f"root-certificates = {json.dumps(str(self.authority))}\n"
        )
        self._start(_SUBMITTER, ["flwr", "run", str(project), "run", "--stream"], {})

    def _start(self, who: str, command: list[str], settings: Mapping[str, str]) -> None:
        log = self.scratch / f"process-{len(self._processes)}.log"
        with log.open("wb") as file:
            output = None if self.verbose else file
            environment = {**os.environ, **_RETURN_MEMORY, **_POLLING, **settings}
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self._processes[who] = process, log

    def _wait(self, is_done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while True:
            # Polled first: what a process wrote before it ended must still count.
            ended = [
                (who, process.returncode, log)
                for who, (process, log) in self._processes.items()
                if process.poll() is not None
            ]
            if is_done():
                return
            if ended and ended[0][0] in self._dispensable and self._has_begun():
                self._dispensable[ended[0][0]]()
            elif ended:
                raise RunError(
                    describe_exit(*ended[0]).replace("exited with 0.", "ended before the run did.")
                )
            if time.monotonic() > deadline:
                raise RunError(f"The SuperLink did not start within {seconds:g} s.")
            time.sleep(0.2)

    def _is_up(self, address: str) -> bool:
        trust = ssl.create_default_context(cafile=self.authority)
        try:
            return httpx.get(f"https://{address}/health", verify=trust, trust_env=False).is_success
        except httpx.HTTPError:
            return False

    def _has_begun(self) -> bool:
        """Until the server has heard from every node, none may drop out."""
        return Progress.of(self.folder).roll_called

    def _has_finished(self) -> bool:
        progress = Progress.of(self.folder)
        if progress.error:
            raise RunError(progress.error)
        return progress.finished


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server((_HOST, 0))).getsockname()[1] for _ in range(count)]
