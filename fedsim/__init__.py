"""Measure how much private text federated BERT training leaks.

The names that this file imports as themselves are the public Python interface, and make up `__all__`. They
load on first use, so that the command line starts without importing torch.
"""

import ast
import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.base.telemetry import switch_off_telemetry

switch_off_telemetry()
# torch's threads spin for milliseconds between operations. When another program takes one of two cores, they
# then wait on each other, and an attack step takes 30 times as long.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
# Huge pages make torch's large allocations, which every round and attack step repeats, several times faster.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

if TYPE_CHECKING:
    from fedsim.attack.base import Attack as Attack
    from fedsim.attack.base import AttackContext as AttackContext
    from fedsim.attack.base import NotApplicable as NotApplicable
    from fedsim.attack.base import Reach as Reach
    from fedsim.attack.base import Reconstruction as Reconstruction
    from fedsim.attack.contract import check_attack as check_attack
    from fedsim.attack.defense_contract import check_defense as check_defense
    from fedsim.attack.extraction import ExtractionAttack as ExtractionAttack
    from fedsim.attack.membership import MembershipAttack as MembershipAttack
    from fedsim.attack.observation import Candidate as Candidate
    from fedsim.attack.observation import Observation as Observation
    from fedsim.attack.observation import Prompt as Prompt
    from fedsim.base.errors import InputError as InputError
    from fedsim.base.errors import Refusal as Refusal
    from fedsim.base.errors import RunError as RunError
    from fedsim.base.errors import is_out_of_memory as is_out_of_memory
    from fedsim.base.files import read_tensors as read_tensors
    from fedsim.base.files import write_tensors as write_tensors
    from fedsim.base.limits import free_memory as free_memory
    from fedsim.base.seeds import add_secure_noise as add_secure_noise
    from fedsim.base.seeds import derive_seed as derive_seed
    from fedsim.base.seeds import secure_normal as secure_normal
    from fedsim.base.seeds import secure_rng_from as secure_rng_from
    from fedsim.base.seeds import seeded as seeded
    from fedsim.base.tensors import Tensors as Tensors
    from fedsim.base.tensors import total_norm as total_norm
    from fedsim.config.schema import Config as Config
    from fedsim.data.encoding import next_token_labels as next_token_labels
    from fedsim.data.records import Entity as Entity
    from fedsim.data.records import Language as Language
    from fedsim.data.records import Record as Record
    from fedsim.data.tasks import Task as Task
    from fedsim.defense.agreed import AgreedModel as AgreedModel
    from fedsim.defense.base import Client as Client
    from fedsim.defense.base import Defense as Defense
    from fedsim.defense.base import Masking as Masking
    from fedsim.defense.base import Strength as Strength
    from fedsim.defense.base import Tuning as Tuning
    from fedsim.defense.prediction import predict as predict
    from fedsim.defense.signal import Signal as Signal
    from fedsim.defense.trained import load_model as load_model
    from fedsim.defense.trained import save_model as save_model
    from fedsim.defense.view import Contributions as Contributions
    from fedsim.defense.view import View as View
    from fedsim.fisher.probes import Linearised as Linearised
    from fedsim.flower.deployed import client_round as client_round
    from fedsim.foreign.truth import RecordTruth as RecordTruth
    from fedsim.models import Model as Model
    from fedsim.models import Tokenizer as Tokenizer
    from fedsim.models import trained_tensors as trained_tensors
    from fedsim.models.building import task_of as task_of
    from fedsim.models.families import Block as Block
    from fedsim.models.families import Family as Family
    from fedsim.models.families import Head as Head
    from fedsim.models.families import family_among as family_among
    from fedsim.models.families import family_of as family_of
    from fedsim.models.language_models import load_language_model as load_language_model
    from fedsim.models.language_models import load_token_classifier as load_token_classifier
    from fedsim.models.prompts import add_prompt as add_prompt
    from fedsim.planning.deployment import agreed_model as agreed_model
    from fedsim.store.plans import MaskingSettings as MaskingSettings
    from fedsim.training.batches import Batch as Batch
    from fedsim.training.settings import Training as Training
    from fedsim.workflow.job import run as run
    from fedsim.workflow.serving import serve as serve
else:
    # Read from the imports above, so that type checkers and programs share one list.
    _MODULES = {
        alias.name: node.module
        for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname == alias.name
    }
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'fedsim' has no attribute '{name}'")
        return getattr(importlib.import_module(_MODULES[name]), name)
