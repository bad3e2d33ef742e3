"""What every defense must keep to, as a check for its author's tests."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import torch

from fedsim.attack.claims import claim_fault
from fedsim.attack.contract import TINY_MODEL
from fedsim.base.seeds import seeded_globals
from fedsim.base.tensors import Tensors
from fedsim.client.round import ClientRound
from fedsim.data.encoding import Encoded, encode
from fedsim.data.records import Entity, Record
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.base import Client, Defense, Tuning, changes_training, hook_fault, overrides
from fedsim.defense.faults import shapes_of, update_fault
from fedsim.defense.hooks import collect_states, configure_training, load_states, record_loss
from fedsim.defense.rewriting import Hook, prepare_rewriting, read_back, rewrite_record
from fedsim.defense.signal import Signal
from fedsim.defense.view import View
from fedsim.models import trained_tensors
from fedsim.training.settings import Training

_RECORDS = (
    Record("anna berg has asthma", "medical", (Entity(0, 9, "name"),), id="1"),
    Record("the court found tom guilty of fraud on 4 May 2019", "legal", (Entity(16, 19, "name"),), id="2"),
)
_LABELS = {"classification": ("legal", "medical"), "ner": ("O", "B-name", "I-name")}
_CLIENT_RECORDS = 1000


def check_defense(defense: Defense, model: str = TINY_MODEL, task: str = "classification") -> None:
    """Try every hook of a defense, and raise AssertionError that names each breach of the contract.

    `protect` keeps names, shapes and dtypes, leaves its input alone and gives finite output, also for an
    update of zeros. `allow_for` says what `protect` really does. Randomness comes from the generator that a
    hook is given, and all state passes through `state_dict`.

    Args:
        defense: An instance, left unchanged.
        model, task: For two rounds of `classification` or `ner`, if it has hooks on training.
    """
    faults: list[str] = []
    try:
        faults.extend(_faults(defense, model, task))
    except Exception as error:
        raise AssertionError(_breach(defense, [*faults, f"{type(error).__name__}: {error}"])) from error
    if faults:
        raise AssertionError(_breach(defense, faults))


def _breach(defense: Defense, faults: list[str]) -> str:
    return f"{type(defense).__name__} breaks the contract: " + " ".join(dict.fromkeys(faults))


def _faults(defense: Defense, model: str, task: str) -> Iterator[str]:
    if fault := hook_fault(defense):
        yield fault
    if defense.strength and defense.strength.option not in type(defense).model_fields:
        yield f"its strength names '{defense.strength.option}', which is not one of its options."
    if not all(isinstance(each, str) for each in defense.cautions()):
        yield "cautions must return a list of sentences."
    typical = _typical_update()
    zeros = {name: torch.zeros_like(tensor) for name, tensor in typical.items()}
    ((name, configured),) = _fresh(defense)
    agreed = AgreedModel(name=model, task=task, language="en", labels=_LABELS[task])
    training = configure_training(
        [(name, configured)], Training(), Client("check", _CLIENT_RECORDS, model=agreed)
    )
    faults = [fault for update in (typical, zeros) for fault in _update_faults(configured, update, training)]
    yield from faults
    if not faults:
        yield from filter(None, [claim_fault(_fresh(configured), typical, training)])
        yield from _state_faults(configured, typical)
    yield from _rewrite_faults(configured, agreed)
    yield from _loss_faults(configured)
    if changes_training(defense) or overrides(defense, "admit") or isinstance(defense, Tuning):
        _train_two_rounds(defense, agreed)


def _fresh(defense: Defense) -> list[tuple[str, Defense]]:
    """The defense as a round gets it: built anew, and named."""
    return [(type(defense).__name__, defense.model_copy(deep=True))]


def _typical_update() -> Tensors:
    source = torch.Generator().manual_seed(0)
    words = torch.randn(50, 8, generator=source) * 1e-3
    words[10:] = 0
    return {
        "bert.embeddings.word_embeddings.weight": words,
        "bert.encoder.layer.0.output.dense.weight": torch.randn(8, 32, generator=source),
        "bert.encoder.layer.0.attention.self.key.bias": torch.zeros(8),
        "classifier.bias": torch.randn(3, generator=source),
    }


def _copy(update: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in update.items()}


def _same(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def _protect(defense: Defense, update: Tensors) -> Tensors:
    return defense.protect(update, torch.Generator().manual_seed(1))


def _update_faults(defense: Defense, update: Tensors, training: Training) -> Iterator[str]:
    shapes, given = shapes_of(update), _copy(update)
    protected = _protect(defense.model_copy(deep=True), given)
    if fault := update_fault(shapes, protected):
        yield fault
        return
    if any(protected[name].dtype != tensor.dtype for name, tensor in update.items()):
        yield "it changed a dtype."
    if not _same(given, update):
        yield "it modified its input."
    if not _same(protected, _protect(defense.model_copy(deep=True), _copy(update))):
        yield "it draws randomness from somewhere other than its generator."
    view = defense.allow_for(View(protected, training))
    if view is not None and (fault := update_fault(shapes, view.update)):
        yield f"in allow_for, {fault}"
    signal = defense.model_copy(deep=True).linearise(
        Signal(_copy(update), _copy(update), training=training), torch.Generator().manual_seed(1)
    )
    if signal is not None and (fault := update_fault(shapes, signal.change)):
        yield f"in linearise, {fault}"


def _state_faults(defense: Defense, update: Tensors) -> Iterator[str]:
    """A second round must be the same on the object of the first, and on a new one with its state."""
    kept, rebuilt = _fresh(defense), _fresh(defense)
    _protect(kept[0][1], _copy(update))
    load_states(rebuilt, collect_states(kept))
    if not _same(_protect(kept[0][1], _copy(update)), _protect(rebuilt[0][1], _copy(update))):
        yield "it keeps state that `state_dict` and `load_state_dict` do not carry to the next round."


def _rewrite_faults(defense: Defense, model: AgreedModel) -> Iterator[str]:
    def prepared() -> list[tuple[str, Defense]]:
        prepare_rewriting(defenses := _fresh(defense), model, 0)
        return defenses

    for hook in get_args(Hook):
        answers = []
        for global_seed in range(8):
            with seeded_globals(global_seed):
                answers.append([rewrite_record(prepared(), 0, record, hook) for record in _RECORDS])
        if any(answer != answers[0] for answer in answers):
            yield f"{hook} draws randomness from somewhere other than its generator."
    alone = rewrite_record(prepared(), 0, _RECORDS[1])
    after_another = list(map(functools.partial(rewrite_record, prepared(), 0), _RECORDS))[1]
    if alone != after_another and not overrides(defense, "state_dict"):
        yield "rewrite gives the same record another result after other records."
    read_back(prepared(), alone.text)


def _loss_faults(defense: Defense) -> Iterator[str]:
    """A loss that depends on other records would void an epsilon."""

    def last_loss(*classes: int) -> float:
        change = record_loss(_fresh(defense))
        assert change
        for label in classes:
            logits, labels = torch.tensor([[0.5, -1.0]], requires_grad=True), torch.tensor([label])
            with seeded_globals(0):
                loss = change(torch.nn.functional.cross_entropy(logits, labels), logits, labels)
        return float(loss.detach().nan_to_num())

    if (
        overrides(defense, "loss")
        and not overrides(defense, "state_dict")
        and last_loss(1) != last_loss(0, 1)
    ):
        yield "loss gives the same record another result after other records, or by chance."


def _train_two_rounds(defense: Defense, plan: AgreedModel) -> None:
    """Raise if a hook raises, or if training gives NaN."""
    model, tokenizer, state = plan.build(), plan.tokenizer(), Tensors()
    if isinstance(defense, Tuning):
        defense.prepare(model)
    with tempfile.TemporaryDirectory() as scratch:
        for number in (1, 2):
            defenses = _fresh(defense)
            prepare_rewriting(defenses, plan, 0)

            def batches(
                training: Training, hooks: list[tuple[str, Defense]] = defenses
            ) -> list[list[Encoded]]:
                records = [rewrite_record(hooks, 0, record) for record in _RECORDS]
                return [encode(records, tokenizer, task=plan.task, labels=plan.labels, max_length=32)]

            client = Client("check", _CLIENT_RECORDS, number, 2, Path(scratch, "memory.json"), plan)
            work = ClientRound(model, batches, Training(batch_size=2), client, 0, defenses, state)
            work.answer(_copy({name: tensor.detach() for name, tensor in trained_tensors(model).items()}))
            state = work.state
