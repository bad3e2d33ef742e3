"""What can be wrong with the output of a defense."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def update_fault(shapes: Mapping[str, tuple[int, ...]], update: Mapping[str, Any]) -> str | None:
    """Why `update`, of tensors or arrays, cannot be sent in place of one with these shapes."""
    if not isinstance(update, Mapping):
        return f"it returned {type(update).__name__}, not a dict of tensors."
    if changed := sorted(set(shapes) ^ set(update)):
        return f"it dropped or added the tensor {changed[0]}."
    for name, shape in shapes.items():
        values = np.asarray(update[name])
        if values.shape != shape:
            return f"it changed the shape of {name} from {shape} to {values.shape}."
        if values.size and not (np.isfinite(values.min()) and np.isfinite(values.max())):
            return f"it returned NaN or infinity in {name}."
    return None
