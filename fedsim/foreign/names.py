"""Which of a model's tensors each array in a message is."""

from collections.abc import Mapping, Sequence

import torch

from fedsim.base.errors import InputError
from fedsim.base.tensors import Tensors
from fedsim.models import Model, tied_copies
from fedsim.models.names import PROMPT, is_constant_buffer, is_spare_copy, plain_name, unwrapped

_FINGERPRINT_ENTRIES = 16


class Naming:
    def __init__(self, model: Model, given: Sequence[str] | None = None) -> None:
        whole = {plain_name(name): tensor for name, tensor in model.state_dict().items()}
        self.state = {name: tensor for name, tensor in whole.items() if not is_constant_buffer(name)}
        parameters = dict(model.named_parameters())
        self.trained = [plain_name(name) for name, tensor in parameters.items() if tensor.requires_grad]
        self._tied = set(map(plain_name, tied_copies(model)))
        orders = [list(self.state), self.trained]
        # peft can list a prompt only of its own wrapper.
        if hasattr(model, "get_base_model") or (hasattr(model, "peft_config") and PROMPT not in self.state):
            import peft

            orders.append(list(peft.get_peft_model_state_dict(model, save_embedding_layers=False)))
        self._orders = [
            [name for name in unwrapped(order, self.state, "`names`") if not is_constant_buffer(name)]
            for order in ([given] if given else orders)
        ]
        if unknown := [name for name in self._orders[0] if name not in self.state]:
            raise InputError(f"`names` holds {unknown[0]}, which the model lacks.")

    def named(self, arrays: Mapping[str, torch.Tensor], source: str = "The message") -> Tensors:
        tensors = self.renamed(arrays, source)
        for name, tensor in tensors.items():
            if name not in self.state:
                raise InputError(f"{source} holds the tensor {name}, which the model lacks.")
            if (own := self.state[name]).shape != tensor.shape:
                raise InputError(
                    f"{name} has the shape {tuple(own.shape)} in the model. {source} gives it the shape"
                    f" {tuple(tensor.shape)}."
                )
            if own.is_floating_point() and not tensor.is_floating_point():
                raise InputError(
                    f"{source} holds {name} as {tensor.dtype}. Turn quantized weights to floats."
                )
        return tensors

    def renamed(self, arrays: Mapping[str, torch.Tensor], source: str) -> Tensors:
        """Arrays whose keys are mere numbers are taken in the model's order that their shapes fit."""
        if is_list(arrays):
            tensors = [arrays[key] for key in sorted(arrays, key=int) if not _is_index(arrays[key])]
            names = self._fitting(tensors, source)
        else:
            tensors, names = list(arrays.values()), unwrapped(arrays, self.state, source)
        pairs = zip(names, tensors, strict=True)
        return {name: each for name, each in pairs if not (self.is_copy(name) or is_constant_buffer(name))}

    def is_copy(self, name: str) -> bool:
        return name in self._tied or is_spare_copy(name)

    def _fitting(self, arrays: Sequence[torch.Tensor], source: str) -> list[str]:
        shapes = [tensor.shape for tensor in arrays]
        for order in self._orders:
            if [self.state[name].shape for name in order] == shapes:
                self._refuse_swaps(order, arrays)
                return order
        counts = " or ".join(dict.fromkeys(str(len(order)) for order in self._orders))
        raise InputError(
            f"{source} holds {len(arrays)} arrays without names, and their shapes do not fit the model's"
            f" {counts} tensors. Pass the model that the clients train, or `names` in the order of the"
            " arrays."
        )

    def _refuse_swaps(self, order: Sequence[str], arrays: Sequence[torch.Tensor]) -> None:
        """Shapes can fit in a wrong order too. Weights that are still the model's own give that away."""

        def fingerprint(tensor: torch.Tensor) -> tuple[float, ...]:
            return tuple(tensor.flatten()[-_FINGERPRINT_ENTRIES:].tolist())

        owners = {fingerprint(self.state[name]): name for name in order if not is_spare_copy(name)}
        for place, (name, tensor) in enumerate(zip(order, arrays, strict=True)):
            # peft's spare copy of a new head is random, or equal to the head.
            received = () if is_spare_copy(name) else fingerprint(tensor)
            if received != fingerprint(self.state[name]) and len(set(received)) > 1 and received in owners:
                raise InputError(
                    f"Array {place} should be {name}, but holds {owners[received]}. Pass `names` in the"
                    " order of the arrays."
                )


def is_list(arrays: Mapping[str, torch.Tensor]) -> bool:
    return all(key.isdecimal() for key in arrays)


def _is_index(tensor: torch.Tensor) -> bool:
    """Whether a nameless array is `position_ids`, which averaging may have turned to floats."""
    count = tensor.numel()
    return (
        tensor.shape == (1, count)
        and count > 2
        and torch.equal(tensor[0].round().long(), torch.arange(count))
    )
