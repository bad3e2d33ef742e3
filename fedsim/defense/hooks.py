"""Calling defenses' hooks, so that a failure names the defense and a wrong result is never used."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from fedsim.base.errors import InputError, Refusal
from fedsim.base.seeds import torch_generator
from fedsim.base.tensors import Tensors
from fedsim.defense.base import Client, Defense, overrides
from fedsim.defense.faults import shapes_of, state_fault, update_fault
from fedsim.training.settings import RecordLoss, Training

# Each with its name, in the listed order. One that is no Defense has no hooks.
Defenses = Sequence[tuple[str, object]]


class DefenseError(RuntimeError):
    def __init__(self, name: str, cause: BaseException) -> None:
        kind = "" if type(cause) in (ValueError, InputError, Refusal) else f"{type(cause).__name__}: "
        super().__init__(f"the defense '{name}' stopped it: {kind}{cause}")
        self.name, self.cause = name, cause


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise DefenseError(name, error) from error


def having(hook: str, defenses: Defenses) -> list[tuple[int, str, Defense]]:
    return [
        (place, name, defense)
        for place, (name, defense) in enumerate(defenses)
        if isinstance(defense, Defense) and overrides(defense, hook)
    ]


def configure_training(defenses: Defenses, training: Training, client: Client) -> Training:
    for _, name, defense in sorted(having("configure", defenses), key=lambda each: each[2].configures_last):
        with blaming(name):
            training = defense.configure(training, client)
            if not isinstance(training, Training):
                raise Refusal("configure must return the Training, as in `return training.replace(...)`.")
    return training


def record_loss(defenses: Defenses) -> RecordLoss | None:
    hooked = having("loss", defenses)
    return functools.partial(_change_loss, hooked) if hooked else None


def _change_loss(
    hooked: list[tuple[int, str, Defense]], loss: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    for _, name, defense in hooked:
        with blaming(name):
            loss = defense.loss(loss, logits, labels)
            if not isinstance(loss, torch.Tensor) or loss.dim() or loss.requires_grad != logits.requires_grad:
                raise Refusal(
                    "loss must return a scalar tensor that is computed from the loss or the logits."
                )
    return loss


@torch.no_grad()
def protect_reply(defense: Defense, reply: Tensors, start: Tensors, seed: int) -> Tensors:
    """Apply `protect` to a gradient, or to weights less `start`. It empties `reply`, to save a copy."""
    update = {}
    for name in list(reply):
        tensor = reply.pop(name)
        update[name] = tensor - start[name].to(tensor.dtype) if start else tensor
    shapes = shapes_of(update)
    dtypes = {name: tensor.dtype for name, tensor in update.items()}
    protected = defense.protect(update, torch_generator(seed))
    del update
    if fault := update_fault(shapes, protected):
        raise Refusal(fault)
    # A copy, since the defense may keep the dict that it returned as its state.
    protected = dict(protected)
    for name, dtype in dtypes.items():
        change = protected.pop(name).to(dtype)
        protected[name] = change + start[name].to(dtype) if start else change
    return protected


def load_states(defenses: Defenses, states: Tensors) -> None:
    """The inverse of `collect_states`."""
    for place, name, defense in having("load_state_dict", defenses):
        prefix = f"{place}/"
        if state := {
            key.removeprefix(prefix): each for key, each in states.items() if key.startswith(prefix)
        }:
            with blaming(name):
                defense.load_state_dict(state)


def collect_states(defenses: Defenses) -> Tensors:
    """Every defense's `state_dict`, with its place in the list before each key."""
    states: Tensors = {}
    for place, name, defense in having("state_dict", defenses):
        with blaming(name):
            state = defense.state_dict()
            if fault := state_fault(state):
                raise Refusal(fault)
        # safetensors refuses tensors that share memory.
        states |= {f"{place}/{key}": tensor.detach().to("cpu", copy=True) for key, tensor in state.items()}
    return states
