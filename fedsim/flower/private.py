"""Every part of Flower that fedsim uses and Flower does not promise to keep. They are why flwr is pinned.

Each is imported when it is first asked for. A test names those that have changed.
"""

import importlib
from typing import Any, NamedTuple


class Part(NamedTuple):
    module: str
    # The parameters, attributes or members that fedsim relies on.
    has: tuple[str, ...] = ()


_COMPAT = "flwr.compat.common.recorddict_compat"
_SECAGG = "flwr.common.secure_aggregation.secaggplus_constants"
_WORKFLOW = "flwr.server.workflow.constant"
PARTS = {
    "ErrorCode": Part("flwr.common.constant", ("CLIENT_APP_RAISED_EXCEPTION",)),
    "KEY_CLIPPING_NORM": Part("flwr.supercore.differential_privacy"),
    # FedSGD inherits this check.
    "FedAvg": Part("flwr.serverapp.strategy", ("_check_and_log_replies",)),
    "FedOpt": Part("flwr.serverapp.strategy.fedopt", ("eta",)),
    "flatten_dict": Part("flwr.common.config"),
    "parse_config_args": Part("flwr.common.config"),
    "run_simulation": Part("flwr.simulation", ("num_supernodes", "backend_config", "verbose_logging")),
    # Secure aggregation runs only on the legacy API.
    "arrayrecord_to_parameters": Part(_COMPAT, ("keep_input",)),
    "parameters_to_arrayrecord": Part(_COMPAT, ("keep_input",)),
    "fitres_to_recorddict": Part(_COMPAT, ("keep_input",)),
    "recorddict_to_fitins": Part(_COMPAT, ("keep_input",)),
    "ClientProxy": Part("flwr.server.client_proxy"),
    "GridClientProxy": Part("flwr.server.compat.grid_client_proxy", ("node_id", "grid", "run_id")),
    "RECORD_KEY_CONFIGS": Part(_SECAGG),
    "RECORD_KEY_STATE": Part(_SECAGG),
    "secaggplus_constants": Part("flwr.common.secure_aggregation", ("Key.MASKED_PARAMETERS", "Key.STAGE")),
    "Stage": Part(_SECAGG, ("SETUP", "SHARE_KEYS")),
    "MAIN_CONFIGS_RECORD": Part(_WORKFLOW),
    "MAIN_PARAMS_RECORD": Part(_WORKFLOW),
    "Key": Part(_WORKFLOW, ("CURRENT_ROUND",)),
    # A local SuperLink, and its login.
    "SuperLinkConnection": Part("flwr.cli.typing", ("address", "root_certificates")),
    "init_http_client_from_connection": Part("flwr.cli.utils"),
    "RegisterNodeRequest": Part("flwr.proto.control_pb2"),
    "UnregisterNodeRequest": Part("flwr.proto.control_pb2"),
    "public_key_to_bytes": Part("flwr.supercore.primitives.asymmetric"),
    "OidcCliPlugin": Part("flwr.cli.auth_plugin", ("host", "store_tokens")),
    "AccountAuthCredentials": Part("flwr.supercore.auth.typing", ("access_token", "refresh_token")),
    "ACCESS_TOKEN_KEY": Part("flwr.common.constant"),
    "NoOpControlAuthnPlugin": Part(
        "flwr.superlink.auth_plugin", ("validate_tokens_in_metadata", "refresh_tokens")
    ),
    "flower_superlink": Part("flwr.superlink.cli.flower_superlink"),
    "load_control_authn_plugin": Part("flwr.superlink.cli.flower_superlink"),
}


def __getattr__(name: str) -> Any:
    if name not in PARTS:
        raise AttributeError(name)
    return getattr(importlib.import_module(PARTS[name].module), name)


def replace(name: str, value: object) -> None:
    """In the module that the part is listed under, where it must exist."""
    __getattr__(name)
    setattr(importlib.import_module(PARTS[name].module), name, value)
