"""Where and with which Flower app a run trains."""

import importlib
import socket
from dataclasses import dataclass, field

from fedsim.base.errors import InputError, suggest
from fedsim.base.plugins import experiment
from fedsim.base.tensors import choose_device
from fedsim.config.schema import Config
from fedsim.planning.resources import BackendConfig


def default_app() -> str:
    return experiment("app").module


@dataclass(frozen=True)
class Launch:
    """The flags of `flower-simulation` that are not part of a config."""

    app: str = field(default_factory=default_app)
    supernodes: int | None = None
    backend: BackendConfig = field(default_factory=BackendConfig)
    verbose: bool = False


def check_runtime(config: Config, launch: Launch) -> None:
    choose_device(config.device)
    if address := config.ray.address:
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except OSError as error:
            raise InputError(f"No Ray cluster answers at ray.address {address}: {error}.") from error
    if launch.app == default_app():
        return
    try:
        module = importlib.import_module(launch.app)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot import the app '{launch.app}': {error}. {suggest(launch.app, [default_app()])}"
        ) from error
    if not (hasattr(module, "server_app") and hasattr(module, "client_app")):
        raise InputError(
            f"The app '{launch.app}' must define server_app and client_app, as {default_app()} does."
        )
