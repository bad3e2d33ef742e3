"""The federation's own process: Flower's simulation engine on a Ray that stays on loopback.

fedsim.runtime.launch starts it, with the environment that must be set before Flower and Ray are imported.
"""

import importlib
import json
import os
import shutil
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from fedsim.errors import InputError, RunError
from fedsim.runtime.environment import active_run_folder
from fedsim.runtime.launch import read_progress
from fedsim.runtime.process_tree import end_session


def start_ray(init_args: dict[str, Any], scratch: Path) -> None:
    import ray

    # Even with usage statistics off, Ray asks cloud metadata addresses what it runs on, unless it finds
    # this file in the home folder.
    home, stand_in = str(Path.home()), scratch / "home"
    stand_in.mkdir()
    (stand_in / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(stand_in)
    try:
        ray.init(
            # Without "local", Ray would join any cluster that it finds.
            address="local",
            include_dashboard=False,
            _temp_dir=str(scratch),
            runtime_env={"env_vars": {"HOME": home, "PYTHONPATH": os.environ["PYTHONPATH"]}},
            **init_args,
        )
    finally:
        os.environ["HOME"] = home


def simulate(app: str, clients: int, backend: dict[str, Any], scratch: str, verbose: bool) -> None:
    start_ray(backend["init_args"], Path(scratch))
    from flwr.simulation import run_simulation

    module = importlib.import_module(app)
    # Deprecated, but the only way to run Flower in the foreground and learn whether it failed.
    run_simulation(
        module.server_app,
        module.client_app,
        num_supernodes=clients,
        backend_config={"client_resources": backend["client_resources"]},
        verbose_logging=verbose,
    )


def _end_with_parent(scratch: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    end_session(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def main() -> int:
    order = json.loads(sys.argv[1])
    threading.Thread(target=_end_with_parent, args=[order["scratch"]], daemon=True).start()
    try:
        simulate(**order)
    except Exception as error:
        traceback.print_exc()
        cause = error.__cause__ or error if type(error) is RuntimeError else error
        ours = isinstance(cause, RunError | InputError)
        reason = str(cause) if ours else f"The server failed with {type(cause).__name__}: {cause}"
        folder = active_run_folder()
        read_progress(folder).model_copy(update={"error": reason}).save(folder.progress)
        return 1
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    sys.stderr.flush()
    # Flower's server thread is no daemon, and would keep a failed run alive.
    os._exit(status)
