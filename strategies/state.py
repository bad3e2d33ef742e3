"""The global model and the server's optimiser in one file, from which a run can go on."""

import json
from pathlib import Path

import torch
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Strategy

from fedsim.base.files import read_metadata, read_tensors, write_tensors
from fedsim.flower.arrays import to_array, views
from fedsim.flower.private import FedOpt
from strategies.fedsgd import FedSGD
from strategies.wrapper import Wrapper

_FLOWER_MOMENTS = ("m_t", "v_t")


def save_state(path: Path, strategy: Strategy, arrays: ArrayRecord) -> None:
    core, tensors = (
        _innermost(strategy),
        {f"weights/{name}": tensor for name, tensor in views(arrays).items()},
    )
    if isinstance(core, FedSGD):
        tensors |= core.moments()
    elif isinstance(core, FedOpt):
        for kind in _FLOWER_MOMENTS:
            moments = getattr(core, kind) or {}
            tensors |= {f"{kind}/{name}": torch.as_tensor(values) for name, values in moments.items()}
    write_tensors(path, tensors, order=json.dumps(list(arrays)))


def restore_state(path: Path, strategy: Strategy) -> ArrayRecord:
    core, tensors, names = _innermost(strategy), read_tensors(path), json.loads(read_metadata(path)["order"])
    arrays = ArrayRecord({name: to_array(tensors.pop(f"weights/{name}")) for name in names})
    if isinstance(core, FedSGD):
        core.restore(tensors)
    elif isinstance(core, FedOpt) and tensors:
        for kind in _FLOWER_MOMENTS:
            setattr(core, kind, {name: tensors[f"{kind}/{name}"].numpy().copy() for name in names})
    return arrays


def _innermost(strategy: Strategy) -> Strategy:
    return _innermost(strategy.inner) if isinstance(strategy, Wrapper) else strategy
