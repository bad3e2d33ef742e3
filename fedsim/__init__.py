"""Measure how much private text federated BERT training leaks.

The names in `__all__` are the public Python interface. They load on first use, so that the command
line starts without importing torch.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from fedsim.base.telemetry import switch_off_telemetry

switch_off_telemetry()
# torch's threads spin for milliseconds between operations. When another program takes one of two cores, they
# then wait on each other, and an attack step takes 30 times as long.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
# Huge pages make torch's large allocations, which every round and attack step repeats, several times faster.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

if TYPE_CHECKING:
    from fedsim.attack.base import Attack, AttackContext, NotApplicable, Reach, Reconstruction
    from fedsim.attack.contract import check_attack
    from fedsim.attack.defense_contract import check_defense
    from fedsim.attack.membership import MembershipAttack
    from fedsim.attack.observation import Candidate, Observation
    from fedsim.base.errors import InputError, Refusal, RunError
    from fedsim.base.tensors import Tensors
    from fedsim.data.records import Entity, Record
    from fedsim.defense.base import Client, Defense, Strength, Tuning
    from fedsim.defense.signal import Signal
    from fedsim.defense.view import View
    from fedsim.foreign.truth import RecordTruth
    from fedsim.training.settings import Training
    from fedsim.workflow.job import run

__all__ = [
    "Attack",
    "AttackContext",
    "Candidate",
    "Client",
    "Defense",
    "Entity",
    "InputError",
    "MembershipAttack",
    "NotApplicable",
    "Observation",
    "Reach",
    "Reconstruction",
    "Record",
    "RecordTruth",
    "Refusal",
    "RunError",
    "Signal",
    "Strength",
    "Tensors",
    "Training",
    "Tuning",
    "View",
    "check_attack",
    "check_defense",
    "run",
]

_EXPORTS = {
    "attack.base": ("Attack", "AttackContext", "NotApplicable", "Reach", "Reconstruction"),
    "attack.contract": ("check_attack",),
    "attack.membership": ("MembershipAttack",),
    "attack.observation": ("Candidate", "Observation"),
    "defense.base": ("Client", "Defense", "Strength", "Tuning"),
    "attack.defense_contract": ("check_defense",),
    "defense.view": ("View",),
    "base.errors": ("InputError", "Refusal", "RunError"),
    "data.records": ("Entity", "Record"),
    "defense.signal": ("Signal",),
    "foreign.truth": ("RecordTruth",),
    "workflow.job": ("run",),
    "base.tensors": ("Tensors",),
    "training.settings": ("Training",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"fedsim.{module}"), name)
    raise AttributeError(f"module 'fedsim' has no attribute '{name}'")
