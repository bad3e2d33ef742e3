"""The global model and the server's optimiser, from which a run can go on."""

import json
import os
from pathlib import Path

import torch
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Strategy

from fedsim.base.files import read_metadata, read_tensors, write_tensors
from fedsim.flower.arrays import to_array, views
from fedsim.flower.private import FedOpt
from fedsim.store.captures import read_sound
from strategies.fedsgd import FedSGD
from strategies.wrapper import Wrapper

_FLOWER_MOMENTS = ("m_t", "v_t")


def save_state(
    path: Path, strategy: Strategy, arrays: ArrayRecord, weights_in: Path | None, is_last: bool
) -> None:
    """`weights_in` is a file that holds `arrays` already. After the last round, no optimiser is needed."""
    core, about = None if is_last else _innermost(strategy), {"order": json.dumps(list(arrays))}
    tensors = {} if weights_in else {f"weights/{name}": tensor for name, tensor in views(arrays).items()}
    if weights_in:
        about["weights_in"] = os.path.relpath(weights_in, path.parent)
    if isinstance(core, FedSGD):
        tensors |= core.moments()
    elif isinstance(core, FedOpt):
        for kind in _FLOWER_MOMENTS:
            moments = getattr(core, kind) or {}
            tensors |= {f"{kind}/{name}": torch.as_tensor(values) for name, values in moments.items()}
    write_tensors(path, tensors, **about)
    if isinstance(core, FedSGD):
        core.rely_on(path)


def restore_state(path: Path, strategy: Strategy) -> ArrayRecord:
    core, tensors, about = _innermost(strategy), read_tensors(path), read_metadata(path)
    names = json.loads(about["order"])
    if "weights_in" in about:
        weights = read_sound(path.parent / about["weights_in"])
    else:
        weights = {name: tensors.pop(f"weights/{name}") for name in names}
    arrays = ArrayRecord({name: to_array(weights[name]) for name in names})
    if isinstance(core, FedSGD):
        core.rely_on(path)
    elif isinstance(core, FedOpt) and tensors:
        for kind in _FLOWER_MOMENTS:
            setattr(core, kind, {name: tensors[f"{kind}/{name}"].numpy().copy() for name in names})
    return arrays


def _innermost(strategy: Strategy) -> Strategy:
    return _innermost(strategy.inner) if isinstance(strategy, Wrapper) else strategy
