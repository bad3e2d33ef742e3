"""LAMP (Balunovic et al., 2022)."""

from typing import Literal

import torch
from pydantic import Field

from attacks._engine.case import Case
from attacks._engine.engine import Matcher
from attacks._engine.guess import Guess
from attacks._engine.matching import AfterStep, GradientMatching
from attacks._engine.metrics import Cosine
from attacks._engine.search import Penalty, Search
from attacks.lamp.language_model import DEFAULT_LANGUAGE_MODELS, LanguageModel
from attacks.lamp.moves import DiscretePhase
from attacks.lamp.start import best_start
from fedsim import AttackContext, Language, Observation

_SHARE_BEFORE_MOVES = 0.1


class Lamp(GradientMatching):
    """Matches the gradient by cosine, and reorders tokens with the help of a language model."""

    lr: float = Field(0.01, gt=0)
    decay: Literal["none", "exponential", "linear"] = "exponential"
    init_draws: int = Field(500, ge=1)
    # None: as many as init_draws.
    init_permutations: int | None = Field(None, ge=0)
    norm_weight: float = Field(1.0, ge=0)
    moves_every: int = Field(375, ge=1)
    move_candidates: int = Field(200, ge=0)
    lm_weight: float = Field(0.2, ge=0)
    # None: GPT-2 for English, and BERT's pseudo-perplexity for Chinese.
    language_model: str | None = None
    lm_passes: int = Field(8, ge=1)

    def metric(self) -> Cosine:
        return Cosine()

    def published_budget(self) -> dict[str, int]:
        return {
            **super().published_budget(),
            "init_draws": 500,
            "init_permutations": 500,
            "move_candidates": 200,
        }

    def prepare(self, language: Language) -> list[str]:
        self.load_prior(language, torch.device("cpu"))
        return super().prepare(language)

    def load_prior(
        self, language: Language, device: torch.device, packed: bool = True
    ) -> LanguageModel | None:
        if not (self.lm_weight and self.move_candidates):
            return None
        return LanguageModel(
            self.language_model or DEFAULT_LANGUAGE_MODELS[language], device, self.lm_passes, packed
        )

    def start(self, matcher: Matcher, case: Case, restart: int, context: AttackContext) -> Guess:
        permutations = self.init_draws if self.init_permutations is None else self.init_permutations
        generator = case.generator("start", restart)
        return best_start(
            matcher, case, self.init_draws, permutations, _mean_norm(matcher), generator, context
        )

    def penalty(self, matcher: Matcher) -> Penalty:
        wanted = _mean_norm(matcher)

        def norm_gap(embeddings: torch.Tensor, is_text: torch.Tensor) -> torch.Tensor:
            mean = (embeddings.norm(dim=-1) * is_text).sum((1, 2)) / is_text.sum((1, 2)).clamp_min(1)
            return self.norm_weight * (mean - wanted).square()

        return norm_gap

    def discrete_phase(self, observation: Observation, context: AttackContext) -> DiscretePhase:
        prior = self.load_prior(observation.language, context.device)
        return DiscretePhase(self.move_candidates, prior, self.lm_weight, observation.decode, context)

    def after_step(self, observation: Observation, context: AttackContext) -> AfterStep:
        phase = self.discrete_phase(observation, context)

        def reorder_when_due(search: Search, last: bool) -> None:
            due = search.steps >= _SHARE_BEFORE_MOVES * self.steps and search.steps % self.moves_every == 0
            if self.move_candidates and (due or last):
                phase.run(search)

        return reorder_when_due


def _mean_norm(matcher: Matcher) -> float:
    return float(matcher.model.get_input_embeddings().weight.detach().norm(dim=1).mean())
