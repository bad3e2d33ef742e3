"""What every defense must keep to, as a check for its author's tests."""

import torch

from fedsim.base.tensors import Tensors
from fedsim.defense.base import Client, Defense, configure_training, hook_fault
from fedsim.defense.claims import claim_fault
from fedsim.defense.faults import update_fault
from fedsim.defense.view import View
from fedsim.flower.mods import passes_errors_on
from fedsim.training.settings import Training


def check_defense(defense: Defense) -> None:
    """Raise AssertionError, naming every breach, unless `defense` keeps the contract.

    It keeps names, shapes and dtypes, leaves its input alone, gives finite output (also for an update of
    zeros), draws randomness only from the generator that it is given, passes error replies on, and says
    in `allow_for` what `protect` really does.
    """
    source = torch.Generator().manual_seed(0)
    typical = {
        "bert.embeddings.word_embeddings.weight": torch.randn(50, 8, generator=source) * 1e-3,
        "bert.encoder.layer.0.output.dense.weight": torch.randn(8, 32, generator=source),
        "bert.encoder.layer.0.attention.self.key.bias": torch.zeros(8),
        "classifier.bias": torch.randn(3, generator=source),
    }
    typical["bert.embeddings.word_embeddings.weight"][10:] = 0
    zeros = {name: torch.zeros_like(tensor) for name, tensor in typical.items()}
    named = [(type(defense).__name__, defense)]
    training = configure_training(named, Training(), Client("check", 1000))
    faults = [
        *_update_faults(defense, typical, training),
        *_update_faults(defense, zeros, training),
        *_error_faults(defense),
    ]
    if not faults and (fault := claim_fault(named, typical, training)):
        faults.append(fault)
    if fault := hook_fault(defense):
        faults.append(fault)
    if defense.strength and defense.strength.option not in type(defense).model_fields:
        faults.append(f"its strength names '{defense.strength.option}', which is not one of its options.")
    if faults:
        raise AssertionError(
            f"{type(defense).__name__} breaks the contract: " + " ".join(dict.fromkeys(faults))
        )


def _update_faults(defense: Defense, update: Tensors, training: Training) -> list[str]:
    def copy() -> Tensors:
        return {name: tensor.clone() for name, tensor in update.items()}

    def same(first: Tensors, second: Tensors) -> bool:
        return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)

    shapes = {name: tuple(tensor.shape) for name, tensor in update.items()}
    given = copy()
    protected = defense.protect(given, torch.Generator().manual_seed(1))
    if fault := update_fault(shapes, protected):
        return [fault]
    faults = []
    if any(protected[name].dtype != tensor.dtype for name, tensor in update.items()):
        faults.append("it changed a dtype.")
    if not same(given, update):
        faults.append("it modified its input.")
    if not same(protected, defense.protect(copy(), torch.Generator().manual_seed(1))):
        faults.append("it draws randomness from somewhere other than its generator.")
    view = defense.allow_for(View(protected, training))
    if view is not None and (fault := update_fault(shapes, view.update)):
        faults.append(f"in allow_for, {fault}")
    return faults


def _error_faults(defense: Defense) -> list[str]:
    return [] if passes_errors_on(defense) else ["it does not pass an error reply on."]
