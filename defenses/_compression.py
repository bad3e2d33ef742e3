"""What the defenses that compress an update share."""

import torch
from pydantic import PrivateAttr

from fedsim import Defense, Tensors


class Compression(Defense):
    """With error feedback, what it withholds is added to the next round's update (Stich et al., 2018)."""

    error_feedback: bool = False
    _withheld: Tensors = PrivateAttr(default_factory=dict)

    def compress(self, update: Tensors, generator: torch.Generator) -> Tensors:
        raise NotImplementedError

    def protect(self, update: Tensors, generator: torch.Generator) -> Tensors:
        if not self.error_feedback:
            return self.compress(update, generator)
        owed = {name: tensor.clone() for name, tensor in update.items()}
        for name, withheld in self._withheld.items():
            # A tampering server may have changed a shape.
            if name in owed and withheld.shape == owed[name].shape:
                owed[name] += withheld.to(owed[name])
        sent = self.compress(owed, generator)
        self._withheld = {name: tensor.sub_(sent[name]) for name, tensor in owed.items()}
        return sent

    def state_dict(self) -> Tensors:
        return self._withheld

    def load_state_dict(self, state: Tensors) -> None:
        self._withheld = dict(state)
