"""One observation, read and set up for gradient matching."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from attacks._engine.decoding import Decoder
from attacks._engine.engine import Matcher
from attacks._engine.guess import Frame, Guess
from attacks._engine.labels import granted_labels, inferred_labels
from attacks._engine.lengths import SHORTEST, infer_lengths
from attacks._engine.memory import free_bytes, guess_bytes
from attacks._engine.target import Problem, Target
from attacks._engine.tokens import leaked_tokens
from fedsim import NotApplicable, Observation, View, derive_seed, family_of

_LENGTH_TRIALS = 4
_LENGTH_GROWTH = 1.3
_NOMINAL_COUNT = (
    "The number of records is private, so the nominal one was taken. "
    "`knowledge: [lengths]` gives the stronger test."
)


@dataclass(frozen=True)
class Case:
    problem: Problem
    decoder: Decoder
    # A single guess, without its word vectors, that every start is a copy of.
    blank: Guess
    labels_follow_tokens: bool
    seed: int
    notes: Sequence[str] = ()

    def generator(self, *purpose: str | int) -> torch.Generator:
        """A stream for each purpose, so that stacking, resuming and the device change no draw."""
        return torch.Generator().manual_seed(derive_seed(self.seed, *purpose))

    def random_guesses(self, count: int, generator: torch.Generator, norm: float | None) -> Guess:
        # Drawn one by one and at the records' own length, so that neither count nor padding changes them.
        _, records, width, size = self.blank.embeddings.shape
        longest = max(self.problem.frame.lengths)
        drawn = torch.stack([torch.randn(records, longest, size, generator=generator) for _ in range(count)])
        drawn = drawn if norm is None else norm * torch.nn.functional.normalize(drawn, dim=-1)
        padded = torch.nn.functional.pad(drawn, (0, 0, 0, width - longest))
        return self.blank.repeated(count)._replace(embeddings=padded.to(self.blank.embeddings))


class Reading:
    """What an observation shows before any search: its target, tokens and lengths."""

    def __init__(
        self,
        observation: Observation,
        view: View,
        target: Target,
        matcher: Matcher,
        seed: int,
        adaptive: bool,
        limit: bool,
    ) -> None:
        self.observation, self.view, self.target, self.matcher = observation, view, target, matcher
        self.seed = derive_seed(seed, observation.client, observation.round)
        self.notes: list[str] = []
        model, tokenizer = matcher.model, observation.tokenizer
        self.task = observation.objective
        if not self.task.uses_cross_entropy:
            raise NotApplicable(
                f"gradient matching knows only cross-entropy, not the loss of {self.task.name}."
            )
        if not observation.records:
            raise NotApplicable("the batch is empty.")
        unused = range(len(tokenizer), model.config.vocab_size)
        leaked = leaked_tokens(view, adaptive) if limit else None
        self.decoder = Decoder(
            model.get_input_embeddings().weight, [*tokenizer.all_special_ids, *unused], leaked
        )
        self._refuse_oversized(SHORTEST)
        lengths = observation.lengths
        if lengths is None and observation.labels and self.task.per_token:
            lengths = [len(labels) for labels in observation.labels]
        if lengths is None:
            lengths = infer_lengths(
                view,
                observation.records,
                family_of(model.config).first_position(model),
                tokenizer.sep_token_id,
                adaptive,
            )
            if observation.labels is None and observation.training.sampling != "shuffle":
                self.notes.append(_NOMINAL_COUNT)
        self.lengths = lengths or self._best_fitting_lengths()
        self._refuse_oversized(max(self.lengths))

    def case(self, width: int, lengths: Sequence[int] | None = None) -> Case:
        observation, model = self.observation, self.matcher.model
        frame = Frame.of(
            lengths or self.lengths, width, model, observation.tokenizer, self.view.unknown_record_scales
        )
        per_token = self.task.per_token
        if observation.labels is None:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "labels"))
            labels = inferred_labels(self.view, frame, self.task, model, self.decoder.tokens, generator)
        else:
            labels = granted_labels(
                observation.labels, frame, per_token, *self.task.choices(model.config.num_labels)
            )
        records, like = len(frame.lengths), frame.embeddings
        mask_entries = len(self.matcher.dropout.ceilings(width)) if self.view.dropout else 0
        blank = Guess(
            like[None],
            labels[None].to(like),
            like.new_zeros(1, records),
            like.new_ones(1, records, mask_entries),
        )
        follow = per_token and observation.labels is None
        return Case(Problem(self.target, frame), self.decoder, blank, follow, self.seed, self.notes)

    def _fits(self, width: int) -> bool:
        model = self.matcher.model
        return guess_bytes(model, self.observation.records, width, with_grad=True) <= free_bytes(model.device)

    def _refuse_oversized(self, width: int) -> None:
        if not self._fits(width):
            raise NotApplicable(
                f"matching {self.observation.records} records of {width} tokens needs more memory than is "
                "free here. A larger machine may still recover them."
            )

    def _best_fitting_lengths(self) -> list[int]:
        """With no trace of the lengths, try random text of a few and keep the closest."""
        records, limit = self.observation.records, self.observation.training.max_length
        norm = float(self.decoder.table.norm(dim=1).mean())
        fits: dict[int, float] = {}
        length = min(6, limit)
        while length <= limit and (not fits or self._fits(length)):
            case = self.case(length, [length] * records)
            guesses = case.random_guesses(_LENGTH_TRIALS, case.generator("length"), norm)
            fits[length] = float(self.matcher.distances([case.problem] * guesses.size, guesses).mean())
            # Longer records only dilute the gradient further once the fit has begun to worsen.
            if len(fits) - list(fits).index(min(fits, key=fits.__getitem__)) > 3:
                break
            length = round(length * _LENGTH_GROWTH)
        best = min(fits, key=fits.__getitem__)
        self.notes.append(
            "The update does not show the records' lengths, so they were guessed. "
            "`knowledge: [lengths]` gives the stronger test."
        )
        return [best] * records
