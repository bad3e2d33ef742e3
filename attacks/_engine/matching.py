"""The attack that DLG, TAG and LAMP are variants of."""

import hashlib
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field

from attacks._engine.case import Case, Reading
from attacks._engine.engine import Engine, Matcher
from attacks._engine.guess import Guess
from attacks._engine.memory import free_bytes
from attacks._engine.metrics import Metric
from attacks._engine.search import Penalty, Search
from attacks._engine.target import Target
from fedsim import Attack, AttackContext, Language, Observation, Reach, Reconstruction, Tensors, family_among

PUBLISHED_STEPS = 5000
_STEPS_BETWEEN_DECAYS = 50
_STEPS_BETWEEN_CHECKS = 25
_REACH_IN_TOKENS = 48
# Tokens times the model's width. Up to here fixed costs are much of a step, so captures are stacked.
_FEW_STATES = 48 * 768
_MOST_STACKED = 8

# Called after each step, and once more at the end with True.
AfterStep = Callable[[Search, bool], None]


class GradientMatching(Attack):
    """Optimises word vectors until their gradient matches the captured one, then takes the nearest tokens."""

    knows_no_records = True
    works_when = "One or two short records, of up to about 20 tokens, after one local step."

    steps: int = Field(PUBLISHED_STEPS, ge=1)
    lr: float = Field(0.1, gt=0)
    # Every 50 steps: times `decay_factor`, or down a straight line to zero as in the FedAttack paper.
    decay: Literal["none", "exponential", "linear"] = "none"
    decay_factor: float = Field(0.89, gt=0, le=1)
    restarts: int = Field(1, ge=1)
    leaked_tokens_only: bool = True
    stop_early: bool = True
    precision: Literal["float32", "bfloat16"] = "float32"

    def reach(self, observation: Observation) -> Reach:
        return Reach(tokens=_REACH_IN_TOKENS)

    def metric(self) -> Metric:
        raise NotImplementedError

    def start(self, matcher: Matcher, case: Case, restart: int, context: AttackContext) -> Guess:
        return case.random_guesses(1, case.generator("start", restart), norm=None)

    def penalty(self, matcher: Matcher) -> Penalty | None:
        return None

    def after_step(self, observation: Observation, context: AttackContext) -> AfterStep:
        return lambda search, last: None

    def published_budget(self) -> dict[str, int]:
        return {"steps": PUBLISHED_STEPS}

    def make_matcher(self, observation: Observation, device: torch.device) -> Matcher:
        return Engine(
            observation.model().to(device), observation.training.dropout, getattr(torch, self.precision)
        )

    def prepare(self, language: Language) -> list[str]:
        short = [
            f"{option} {given:,} of {published:,}"
            for option, published in self.published_budget().items()
            if (given := getattr(self, option)) is not None and given < published
        ]
        caveat = (
            f"It runs on less than its published budget ({', '.join(short)}), so it understates the leak."
        )
        return [caveat] if short else []

    def group(self, observations: Sequence[Observation]) -> list[list[Observation]]:
        groups: list[list[Observation]] = []
        open_groups: dict[object, list[Observation]] = {}
        digests: dict[str, bytes] = {}
        for observation in observations:
            room = self._stack_room(observation)
            # A model that stays fixed is sent anew in each round.
            if room > 1 and observation.weights_id not in digests:
                digests[observation.weights_id] = _digest(observation.weights())
            weights = digests.get(observation.weights_id)
            key = (weights, observation.training.model_dump_json(), observation.records)
            if room > 1 and len(open_groups.get(key, [])) in range(1, room):
                open_groups[key].append(observation)
                continue
            groups.append([observation])
            if room > 1:
                open_groups[key] = groups[-1]
        return groups

    def reconstruct(self, observation: Observation, context: AttackContext) -> Reconstruction:
        return self.reconstruct_many([observation], context)[0]

    @torch.no_grad()
    def reconstruct_many(
        self, observations: Sequence[Observation], context: AttackContext
    ) -> list[Reconstruction]:
        matcher = self.make_matcher(observations[0], context.device)
        cases = self.read(observations, matcher, context)
        checkpoint = context.checkpoints / "search.safetensors" if context.checkpoints else None
        resuming = checkpoint is not None and checkpoint.exists()
        starts = [
            case.blank if resuming else self.start(matcher, case, restart, context)
            for case in cases
            for restart in range(self.restarts)
        ]
        rows = [case for case in cases for _ in range(self.restarts)]
        search = Search(matcher, rows, Guess.stack(starts), self.lr, self.penalty(matcher))
        if checkpoint and resuming:
            search.restore(checkpoint)
        after_step = self.after_step(observations[0], context)
        while search.steps < self.steps and search.unsolved_rows() and not context.out_of_time():
            search.step(self._decay_at(search.steps))
            if search.steps < self.steps:
                after_step(search, False)
            if self.stop_early and search.steps % _STEPS_BETWEEN_CHECKS == 0:
                search.check_decoded()
            if checkpoint:
                search.save(checkpoint, only_if_due=True)
            # The last reordering is still to come, and counts as a step.
            context.progress(search.steps, self.steps + 1)
        cut_short = search.steps < self.steps and bool(search.unsolved_rows())
        if checkpoint and cut_short and search.steps:
            search.save(checkpoint)
        elif checkpoint:
            shutil.rmtree(checkpoint.parent, ignore_errors=True)
        search.return_to_best()
        after_step(search, True)
        distances = matcher.distances(search.problems, search.guess).nan_to_num(math.inf, math.inf)
        return [
            replace(self._result(search, case, distances), weaknesses=_not_imitated(each))
            for case, each in zip(cases, observations, strict=True)
        ]

    def read(
        self, observations: Sequence[Observation], matcher: Matcher, context: AttackContext
    ) -> list[Case]:
        readings = []
        for observation in observations:
            view = observation.view()
            target = Target(
                view.with_even_noise(), self.metric(), context.device, getattr(torch, self.precision)
            )
            readings.append(
                Reading(
                    observation, view, target, matcher, context.seed, self.adaptive, self.leaked_tokens_only
                )
            )
        width = max(max(reading.lengths) for reading in readings)
        return [reading.case(width) for reading in readings]

    def _result(self, search: Search, case: Case, distances: torch.Tensor) -> Reconstruction:
        if case.seed in search.solved:
            text, steps = search.solved[case.seed]
            return Reconstruction(
                ids=text, steps_run=steps, notes=[*case.notes, "Its text reproduces the gradient."]
            )
        row = min(
            (row for row, row_case in enumerate(search.rows) if row_case is case),
            key=lambda row: float(distances[row]),
        )
        if not distances[row].isfinite():
            raise ArithmeticError("the search diverged: no guess has a finite distance.")
        notes = [*case.notes]
        if search.steps < self.steps:
            notes.append(
                f"It ran out of time after {search.steps:,} of {self.steps:,} steps. Run it again to go on."
            )
        text = case.decoder.records(search.guess.embeddings[row], case.problem.frame)
        return Reconstruction(
            ids=text, steps_run=search.steps, notes=notes, cut_short=search.steps < self.steps
        )

    def _decay_at(self, step: int) -> float:
        periods = step // _STEPS_BETWEEN_DECAYS
        if self.decay == "linear":
            return 1 - periods * _STEPS_BETWEEN_DECAYS / self.steps
        return self.decay_factor**periods if self.decay == "exponential" else 1.0

    def _stack_room(self, observation: Observation) -> int:
        """How many captures like this one are worth stacking, and fit."""
        few_tokens = _FEW_STATES // observation.model_config.hidden_size
        if observation.records > few_tokens // 8:
            return 1
        update = observation.update()
        positions = update.get(family_among(update).position_table or "")
        longest = observation.training.max_length if positions is None else int(positions.any(1).sum())
        longest = max(observation.lengths or [min(longest, observation.training.max_length)])
        if observation.records * longest * self.restarts > few_tokens:
            return 1
        # Each capture is held twice, plain and packed, and half of the memory is left for the rest.
        fitting = free_bytes(torch.device("cpu")) // (4 * sum(tensor.nbytes for tensor in update.values()))
        return min(_MOST_STACKED, fitting)


def _digest(weights: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in weights.items():
        digest.update(name.encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.digest()


def _not_imitated(observation: Observation) -> list[str]:
    """Where a guess's gradient is not computed as the client's was."""
    training = observation.training
    causes = {
        # A guess has one separator and one segment.
        "pairs of texts": observation.pairs,
        "training in half precision": training.bf16,
        # Each pass weighs the same, however many labels it has.
        "gradient accumulation": training.passes > 1,
    }
    return [cause for cause, holds in causes.items() if holds]
