"""`fedsim bench --check`: every task, defense and attack once on a device, against the CPU."""

import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar
from unittest import mock

import torch

from attacks._engine.matching import GradientMatching
from attacks.untangle.anchors.splitting import split
from attacks.untangle.encoder import Encoder
from attacks.untangle.gradients import Gradients
from attacks.untangle.placement import place
from attacks.untangle.vocabulary import find_vocabulary
from experiments.bench.untrained import untrained_bert, untrained_decoder
from fedsim import AttackContext, RunError, Tensors, Training
from fedsim.attack.loading import load_attack
from fedsim.attack.local_run import LocalRun
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.pipeline import AttackRun
from fedsim.base.plugins import Kind, installed_names, is_shipped
from fedsim.base.progress import untracked
from fedsim.base.seeds import seeded
from fedsim.base.tensors import choose_device, total_norm
from fedsim.config.schema import Device, PluginEntry
from fedsim.data.records import Entity, Record
from fedsim.data.tasks import find_task, tasks
from fedsim.defense.agreed import AgreedModel
from fedsim.store.attempts import Attempt

_TEXTS = (
    "anna has severe asthma",
    "tom was charged with fraud last year",
    "maria studied chemistry in lisbon",
    "omar was treated with insulin at home",
    "lena signed the lease in march",
    "hugo has worked in lisbon since may",
)
_BATCH, _CLASSES, _TAGS = 3, ("no", "yes"), ("O", "B-NAME", "I-NAME")
# Weights this large give attention and positions about the weight that they have in a trained model.
_MODEL = {
    **{"vocab_size": 200, "hidden_size": 128, "intermediate_size": 512, "max_position_embeddings": 32},
    **{"num_hidden_layers": 3, "num_attention_heads": 2, "initializer_range": 0.08},
}
_DECODERS: dict[str, dict[str, object]] = {
    "gpt2": {"n_embd": 64, "n_layer": 3, "n_head": 2, "n_positions": 32},
    "llama": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2},
}
_BRIEF = {"steps": 3, "knowledge": ["labels", "lengths"]}
_BRIEF_LAMP = {**_BRIEF, "init_draws": 4, "moves_every": 2, "move_candidates": 4, "lm_weight": 0}
_ATTACKS: dict[str, Mapping[str, object]] = {
    "dlg": _BRIEF,
    "tag": _BRIEF,
    "lamp": _BRIEF_LAMP,
    "pooler": {**_BRIEF_LAMP, "units": 1000},
    "fishing": {"records": _BATCH},
}
_PRIVATE = {"calibration": "private_batch", "probes": 2}
_DEFENSES: dict[str, Mapping[str, object]] = {
    "dp_sgd": {"noise_multiplier": 0.01},
    # At a usual rate, the size of so small a batch's gradient varies twofold with the masks.
    "dropout": {"rate": 0.01},
    "optimal_dp_sgd": {"probes": 2},
    "optimal_noise": _PRIVATE,
    "optimal_prune": _PRIVATE,
    "private_head": {"noise_multiplier": 0},
}
# They draw on the device, whose generator is not the CPU's.
_RANDOM = {"dp_sgd", "dropout", "optimal_dp_sgd", "optimal_noise", "optimal_prune"}
# Settings in which untangle takes other code paths than for a plain gradient.
_UNTANGLED: dict[str, dict[str, Any]] = {
    "under dropout": {"dropout": None},
    "with frozen embeddings": {"dropout": None, "defenses": ["freeze_embeddings"]},
    "under pruning": {"defenses": ["prune"]},
    "after one step of AdamW": {"upload": "weights", "optimizer": "adamw", "lr": 1e-3},
    "after three steps of AdamW": {"upload": "weights", "optimizer": "adamw", "steps": 3, "batch_size": 1},
}


# A device's random numbers are not the CPU's, so random work may differ by chance, but not on every seed.
_SEEDS_FOR_RANDOM_WORK = 10

Output = TypeVar("Output")


class Measure(NamedTuple, Generic[Output]):
    name: str
    between: Callable[[Output, Output], float]
    tolerance: float
    # Both sides are run with up to so many seeds, until they agree.
    seeds: int = 1


class Row(NamedTuple):
    work: str
    measure: str
    tolerance: float
    # None where it raised the error in `remark`.
    difference: float | None
    seconds: float = 0.0
    remark: str = ""

    @property
    def failed(self) -> bool:
        return self.difference is None or not self.difference <= self.tolerance


def _relative_error(expected: Tensors, found: Tensors) -> float:
    return total_norm({name: found[name].cpu() - own for name, own in expected.items()}) / total_norm(
        expected
    )


def _log_norm_ratio(expected: Tensors, found: Tensors) -> float:
    return abs(math.log(total_norm(found) / total_norm(expected)))


def _bigram_difference(expected: Attempt, found: Attempt) -> float:
    """The share of neighbouring pairs of words that only one answer has."""
    first, second = (
        {pair for text in each.texts for pair in itertools.pairwise(["", *text.split(), ""])}
        for each in (expected, found)
    )
    return len(first ^ second) / max(1, len(first) + len(second))


def _word_difference(expected: Attempt, found: Attempt) -> float:
    first, second = (set(" ".join(each.texts).split()) for each in (expected, found))
    return len(first ^ second) / max(1, len(first) + len(second))


def _score_error(expected: Attempt, found: Attempt) -> float:
    return _relative_error(*({"": torch.tensor(each.scores)} for each in (expected, found)))


def _completion_difference(expected: Attempt, found: Attempt) -> float:
    pairs = list(zip(expected.completions or (), found.completions or (), strict=True))
    return sum(first != second for first, second in pairs) / len(pairs)


_ENTRIES, _SIZES = (
    Measure("entries", _relative_error, 1e-3),
    Measure("size", _log_norm_ratio, 0.1, _SEEDS_FOR_RANDOM_WORK),
)
# Rounding can move an entry across a threshold.
_CHANGED_ENTRIES = _ENTRIES._replace(tolerance=0.02)
_TEXT = Measure("text", _bigram_difference, 0.25, _SEEDS_FOR_RANDOM_WORK)
_WORDS = Measure("words", _word_difference, 0.25, _SEEDS_FOR_RANDOM_WORK)
_PLACES = _ENTRIES._replace(tolerance=0.05)
_SCORES = Measure("scores", _score_error, 0.05)
_COMPLETIONS = Measure("completions", _completion_difference, 0.25)


class Check:
    def __init__(self, device: Device, scratch: Path) -> None:
        self._device, self._scratch, self._folders = device, scratch, itertools.count()
        self._model = untrained_bert(scratch / "model", " ".join(_TEXTS), **_MODEL)
        self._decoders = {
            kind: untrained_decoder(scratch / kind, kind, " ".join(_TEXTS), initializer_range=0.08, **sizes)
            for kind, sizes in _DECODERS.items()
        }

    def rows(self) -> Iterator[Row]:
        with mock.patch.dict(os.environ, FEDSIM_CACHE=str(self._scratch / "cache")):
            for task in (name for name, task in tasks().items() if not task.is_causal):
                yield self._compare(f"Task {task}", _ENTRIES, partial(self._update, task=task))
            for name in _shipped("defense"):
                yield self._defense(name)
            for name in _shipped("attack"):
                yield from self._attack(name)
            for kind in self._decoders:
                yield from self._decoder(kind)
            for setting, changes in _UNTANGLED.items():
                # Its search is random, and need not settle in these.
                work = partial(self._attempt, PluginEntry(name="untangle", rounds=7), **changes)
                yield self._compare(f"Attack untangle, {setting}", _WORDS, work)
                yield self._compare(f"Placement, {setting}", _PLACES, partial(self._placement, **changes))

    def _defense(self, name: str) -> Row:
        entry, work = PluginEntry(name=name, **_DEFENSES.get(name, {})), f"Defense {name}"
        measure = _SIZES if name in _RANDOM else _CHANGED_ENTRIES
        return self._compare(work, measure, partial(self._update, defenses=[entry]))

    def _attack(self, name: str) -> Iterator[Row]:
        entry = PluginEntry(name=name, **_ATTACKS.get(name, {}))
        if name == "extract":
            yield self._compare(f"Attack {name}", _COMPLETIONS, partial(self._completions, entry))
            return
        measure = _SCORES if name == "confirm" else _TEXT
        yield self._compare(f"Attack {name}", measure, partial(self._attempt, entry))
        if name in ("dlg", "tag", "lamp"):
            yield self._compare(f"Attack {name}, one step", _ENTRIES, partial(self._step, entry))

    def _decoder(self, kind: str) -> Iterator[Row]:
        update = partial(self._update, task="causal_lm", decoder=kind)
        yield self._compare(f"Task causal_lm, {kind}", _ENTRIES, update)
        private = [PluginEntry(name="lora"), PluginEntry(name="dp_sgd", noise_multiplier=0)]
        yield self._compare(f"Defenses lora and dp_sgd, {kind}", _ENTRIES, partial(update, defenses=private))
        for name, measure in (("token_set", _WORDS), ("untangle", _TEXT), ("confirm", _SCORES)):
            work = partial(self._attempt, PluginEntry(name=name), decoder=kind)
            yield self._compare(f"Attack {name}, {kind}", measure, work)
        work = partial(self._attempt, PluginEntry(name="untangle"), defenses=["lora"], decoder=kind)
        yield self._compare(f"Attack untangle, under LoRA, {kind}", _TEXT, work)

    def _completions(self, entry: PluginEntry, device: Device, seed: int) -> Attempt:
        """A client's own weights stand for a released model."""
        return self._attempt(entry, device, seed, decoder="llama", upload="weights")

    def _compare(self, work: str, measure: Measure[Output], run: Callable[[Device, int], Output]) -> Row:
        for seed in range(measure.seeds):
            try:
                expected, start = run("cpu", seed), time.perf_counter()
                difference = measure.between(expected, run(self._device, seed))
            except Exception as error:
                remark = f"{type(error).__name__}: {error}"
                return Row(work, measure.name, measure.tolerance, None, remark=remark)
            if difference <= measure.tolerance or not math.isfinite(difference):
                break
        remark = f"It was tried with {seed + 1} seeds." if seed else ""
        return Row(work, measure.name, measure.tolerance, difference, time.perf_counter() - start, remark)

    def _local_run(
        self, device: Device, task: str, defenses: Sequence[PluginEntry | str], decoder: str = ""
    ) -> LocalRun:
        labels = () if find_task(task).is_self_supervised else _TAGS if task == "ner" else _CLASSES
        plan = AgreedModel(
            name=self._decoders.get(decoder, self._model), task=task, language="en", labels=labels
        )
        entries = [PluginEntry(name=each) if isinstance(each, str) else each for each in defenses]
        return LocalRun(self._scratch / str(next(self._folders)), plan, entries, device=device)

    def _update(
        self,
        device: Device,
        seed: int,
        task: str = "classification",
        defenses: Sequence[PluginEntry] = (),
        decoder: str = "",
    ) -> Tensors:
        local_run = self._local_run(device, task, defenses, decoder)
        _capture(local_run, seed)
        return CaptureFolder(local_run.folder.captures).observations()[0].update()

    def _attempt(
        self,
        entry: PluginEntry,
        device: Device,
        seed: int,
        defenses: Sequence[str] = (),
        decoder: str = "",
        **training: object,
    ) -> Attempt:
        """The update comes from the CPU, so that both sides attack the same one."""
        task = "causal_lm" if decoder else "classification"
        attack, local_run = load_attack(entry), self._local_run("cpu", task, defenses, decoder)
        if attack.tampers():
            local_run.tamper(attack)
        if "lora" in defenses:
            # A has no gradient until B has trained.
            local_run.warm_up([list(map(Record, _TEXTS))], lr=0.01)
        _capture(local_run, 0, **training)
        attack.prepare("en")
        folder = local_run.folder
        work = AttackRun(
            entry.name, attack, folder, CaptureFolder(folder.captures), seed, choose_device(device)
        )
        (attempt,) = work.run(untracked)
        if attempt.status != "ok":
            raise RunError(attempt.reason)
        return attempt

    def _step(self, entry: PluginEntry, device: Device, seed: int) -> Tensors:
        """A few steps leave the text at chance, so the distance and its gradient are compared too."""
        attack, local_run = load_attack(entry), self._local_run("cpu", "classification", ())
        assert isinstance(attack, GradientMatching)
        _capture(local_run)
        observations = CaptureFolder(local_run.folder.captures).observations()
        matcher = attack.make_matcher(observations[0], choose_device(device))
        (case,) = attack.read(observations, matcher, AttackContext(device=choose_device(device)))
        found = {}
        # A single guess takes other code paths than a stack of them.
        for count in (1, 2):
            distances, grads = matcher.value_and_grad(
                [case.problem] * count, case.random_guesses(count, case.generator(seed), 1.0)
            )
            found[str(count)] = (grads.embeddings * distances.view(-1, 1, 1, 1)).cpu()
        return found

    def _placement(
        self, device: Device, seed: int, defenses: Sequence[str] = (), **training: object
    ) -> Tensors:
        """untangle's search is random, so what it starts from is compared too."""
        local_run = self._local_run("cpu", "classification", defenses)
        _capture(local_run, 0, **training)
        (observation,) = CaptureFolder(local_run.folder.captures).observations()
        encoder = Encoder(observation.model().to(choose_device(device)), 1)
        gradients = Gradients(observation.view(), None, encoder)
        with seeded(seed):
            placement = place(gradients, encoder, find_vocabulary(gradients, encoder, True))
            energies = torch.ones(sum(placement.probs.shape), dtype=torch.float64, device=encoder.device)
            rows, order = split(gradients, placement, energies).value, placement.tokens.argsort()
        return {"places": placement.probs[order].cpu(), "rows": (rows[order] / rows.norm()).cpu()}


def _shipped(kind: Kind) -> list[str]:
    return [name for name in installed_names(kind) if is_shipped(kind, name)]


def _capture(local_run: LocalRun, seed: int = 0, **training: object) -> None:
    records = [
        Record(text, _CLASSES[index % 2], (Entity(0, text.index(" "), "NAME"),))
        for index, text in enumerate(_TEXTS)
    ]
    if local_run.plan.task == "multilabel":
        records = [each.with_labels(_CLASSES[: 1 + index % 2]) for index, each in enumerate(records)]
    if local_run.plan.objective.is_causal:
        # A first word has no text before it to complete.
        records = [
            Record(text, sensitive=(Entity(text.rindex(" ") + 1, len(text), "LAST"),)) for text in _TEXTS
        ]
    settings = Training(**{"batch_size": _BATCH, "dropout": 0, "max_length": 16, **training})
    local_run.capture("check", records[:_BATCH], settings, records[_BATCH:], seed)
