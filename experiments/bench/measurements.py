"""What `fedsim bench` measures."""

import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from attacks._engine.baseline import Baseline
from attacks._engine.case import Case
from attacks._engine.engine import Matcher
from attacks._engine.guess import Guess
from attacks._engine.matching import GradientMatching
from attacks._engine.search import Search
from attacks.dlg import Dlg
from attacks.lamp import Lamp
from attacks.lamp.baseline import BaselineLamp
from attacks.tag import Tag
from experiments.bench.workload import Workload, find_observation
from fedsim import AttackContext, Observation
from fedsim.config.validation import validate
from fedsim.runtime.memory import own_peak_bytes
from fedsim.scoring.scores import Scorer
from fedsim.store.truth import read_truth

_LOSSES: dict[str, type[GradientMatching]] = {"L2": Dlg, "cosine": Lamp, "TAG": Tag}
_STACKED, _CANDIDATES = 8, 64
# Two turns of steps and moves, so that the baseline ends within minutes on a CPU.
_LAMP_BUDGET = {"steps": 150, "init_draws": 30, "moves_every": 75}

Work = Callable[[], object]


class Figure(NamedTuple):
    work: str
    baseline: float
    engine: float
    unit: str = "s"
    remark: str = ""

    @property
    def ratio(self) -> float:
        return self.baseline / self.engine


def measure(workload: Workload) -> Iterator[Figure]:
    parts = {"steps": _steps, "stacks": _stacks, "memory": _memory, "attack": _whole_attack}
    for part in workload.settings.parts:
        yield from parts[part](workload)


class _Side:
    """The engine or the baseline, set up on some observations."""

    def __init__(
        self, attack: GradientMatching, observations: Sequence[Observation], device: torch.device, plain: bool
    ) -> None:
        first = observations[0]
        self.matcher: Matcher = (
            Baseline(first.model().to(device), 0) if plain else attack.make_matcher(first, device)
        )
        self.attack, self.cases = (
            attack,
            attack.read(observations, self.matcher, AttackContext(device=device)),
        )

    def step(self, rows: Sequence[Case]) -> Work:
        start = Guess.stack(
            [case.random_guesses(1, case.generator(row), 1.0) for row, case in enumerate(rows)]
        )
        search = Search(self.matcher, rows, start, self.attack.lr, self.attack.penalty(self.matcher))
        return lambda: search.step(1.0)

    def scoring(self, count: int) -> Work:
        case = self.cases[0]
        guesses = case.random_guesses(count, case.generator(), 1.0)
        return lambda: self.matcher.distances([case.problem] * count, guesses)


def _sides(workload: Workload, loss: str, observations: Sequence[Observation]) -> tuple[_Side, _Side]:
    plain, fast = _LOSSES[loss](), _LOSSES[loss](precision=workload.settings.precision)
    return _Side(plain, observations[:1], workload.device, True), _Side(
        fast, observations, workload.device, False
    )


def _seconds(work: Work, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def _alternate(workload: Workload, name: str, baseline: Work, engine: Work, engine_does: int = 1) -> Figure:
    """Medians after one warm-up each. The engine's time is for one of the things that it does at once."""
    rounds = [
        [_seconds(work, workload.device) for work in (baseline, engine)]
        for _ in range(workload.settings.repeats + 1)
    ]
    slow, fast = (statistics.median(side) for side in zip(*rounds[1:], strict=True))
    return Figure(name, slow, fast / engine_does)


def operations(work: Work) -> int:
    """Floating-point operations in matrix products."""

    def added(bias: torch.Size, left: torch.Size, right: torch.Size, *_: object, **__: object) -> int:
        return 2 * math.prod(left) * right[-1]

    def linear(rows: torch.Size, *_: object, out_shape: torch.Size, **__: object) -> int:
        return 2 * math.prod(rows) * out_shape[-1]

    # torch counts neither its products in place nor oneDNN's.
    uncounted: dict[object, Callable[..., int]] = {
        torch.ops.aten.addmm_: added,
        torch.ops.aten.baddbmm_: added,
    }
    if torch.backends.mkldnn.is_available():
        uncounted[torch.ops.mkldnn._linear_pointwise] = linear
    with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        work()
    return counter.get_total_flops()


def _steps(workload: Workload) -> Iterator[Figure]:
    rate = product_rate(workload.device)
    for tokens in (12, 64):
        for loss in _LOSSES:
            plain, fast = _sides(workload, loss, [workload.of_length(tokens)])
            step = fast.step(fast.cases)
            figure = _alternate(workload, f"One {loss} step, {tokens} tokens", plain.step(plain.cases), step)
            share = operations(step) / figure.engine / rate
            yield figure._replace(remark=f"{share:.0%} of {rate / 1e9:.0f} GFLOPS")


def _stacks(workload: Workload) -> Iterator[Figure]:
    plain, fast = _sides(workload, "cosine", [workload.of_length(12, variant) for variant in range(_STACKED)])
    for kind, rows in (("restarts", fast.cases[:1] * _STACKED), ("captures", fast.cases)):
        name = f"{_STACKED} stacked {kind} of 12 tokens, each"
        yield _alternate(workload, name, plain.step(plain.cases), fast.step(rows), _STACKED)
    yield _alternate(
        workload,
        "Scoring one candidate of 12 tokens",
        plain.scoring(1),
        fast.scoring(_CANDIDATES),
        _CANDIDATES,
    )


def _peak_of_steps(
    captures: Path, client: str, attack: GradientMatching, device: torch.device, plain: bool
) -> float:
    side = _Side(attack, [find_observation(captures, client)], device, plain)
    step = side.step(side.cases)
    for _ in range(2):
        step()
    return (torch.cuda.max_memory_allocated() if device.type == "cuda" else own_peak_bytes()) / 1e9


def _memory(workload: Workload) -> Iterator[Figure]:
    client, spawn = workload.of_length(64).client, multiprocessing.get_context("spawn")
    for loss in ("cosine", "TAG"):
        peaks = []
        for plain, precision in ((True, "float32"), (False, workload.settings.precision)):
            attack = validate(_LOSSES[loss], {"precision": precision})
            # A process each, since a process's peak memory never falls.
            with ProcessPoolExecutor(1, spawn) as pool:
                peaks.append(
                    pool.submit(
                        _peak_of_steps, workload.folder.captures, client, attack, workload.device, plain
                    ).result()
                )
        yield Figure(f"Peak memory of a {loss} step, 64 tokens", peaks[0], peaks[1], "GB")


def _whole_attack(workload: Workload) -> Iterator[Figure]:
    settings, observation = workload.settings, workload.of_text("sentence", workload.settings.text)
    options = {**_LAMP_BUDGET, **({"lm_weight": 0} if settings.model == "random" else {}), **settings.lamp}
    truth = read_truth(workload.folder, observation.contributors, 1)
    assert truth
    scorer = Scorer([truth], observation.tokenizer, observation.training.max_length)
    seconds, remarks = [], []
    for attack in (
        validate(BaselineLamp, options),
        validate(Lamp, {**options, "precision": settings.precision}),
    ):
        attack.prepare("en")
        start = time.perf_counter()
        found = attack.reconstruct(observation, AttackContext(device=workload.device))
        seconds.append(time.perf_counter() - start)
        remarks.append(
            f"ROUGE-L {scorer.score_records(found.ids or []).scores.rougeL:.0f} in {found.steps_run} steps"
        )
    yield Figure("A whole LAMP attack", seconds[0], seconds[1], remark=" against ".join(remarks))


def product_rate(device: torch.device) -> float:
    """Floating-point operations a second, in a large matrix product."""
    size = 4096 if device.type == "cuda" else 768
    matrix, seconds = torch.ones(size, size, device=device), []
    for _ in range(5):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
