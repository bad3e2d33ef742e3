"""Rounds of linking, repair and peeling, and the best answer that they have reached."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from attacks.untangle.certify import Found, certified_records, uncertified_records
from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.encoder import Encoder
from attacks.untangle.ends import Ends
from attacks.untangle.linking import Linker
from attacks.untangle.placement import Placement
from attacks.untangle.repair import PRIOR_MERIT, repair
from attacks.untangle.review import Review
from attacks.untangle.spans import Span

_MOST_LINKS = 4
_PROGRESS, _STALLED = 0.995, 2


class Search:
    def __init__(
        self,
        encoder: Encoder,
        spans: Sequence[Span],
        placement: Placement,
        draft: Draft,
        special: SpecialTokens,
        lengths_known: bool,
        total: int | None,
    ) -> None:
        self.encoder, self.spans, self.placement, self.draft = encoder, spans, placement, draft
        self.special, self.lengths_known, self.total = special, lengths_known, total
        self.linker = Linker(encoder, spans, draft, special.end)
        end_probs = placement.probs[placement.tokens == special.end][0]
        self._ends = Ends(special.end, PRIOR_MERIT * end_probs.logit(0.02))
        self.rounds = self.idle_rounds = 0
        self._certified: list[Found] = []
        self._others = [Found(draft.tokens[slots].tolist(), 0.0) for slots in draft.records()]
        self._lowest_cost = self._threshold = math.inf

    @property
    def found(self) -> list[Found]:
        """Surest first."""
        return [*self._certified, *sorted(self._others, key=lambda each: -each.confidence)]

    @property
    def solved(self) -> bool:
        return not self.draft.size

    def round(self) -> None:
        self.rounds += 1
        for _ in range(self._links()):
            self.draft = self.linker.step(self.draft)
        review = Review(self.encoder, self.spans, self.draft)
        if certified := certified_records(review, self.special, self._certified):
            self._peel(review, certified)
            if self.solved:
                return
            review = Review(self.encoder, self.spans, self.draft)
        repaired = repair(
            review, self.placement, self.linker.wanted, self.special, self._threshold, not self.lengths_known
        )
        self._threshold = repaired.threshold
        self.idle_rounds = 0 if review.cost < _PROGRESS * self._lowest_cost else self.idle_rounds + 1
        if review.cost < self._lowest_cost:
            self._lowest_cost = review.cost
            self._others = uncertified_records(review, self._threshold)
        self.draft = repaired.draft
        if not self.lengths_known:
            total = self.total and self.total - len(self.spans[0].peeled)
            self.draft, sources = self._ends.move(self.draft, repaired.merits - self._threshold, total)
            self.linker.follow(sources, self.draft)
            if self.idle_rounds and self.idle_rounds % _STALLED == 0:
                self.draft, sources = self._ends.stretch(self.draft)
                self.linker.follow(sources, self.draft)

    def _links(self) -> int:
        """More records take more steps to link."""
        return min(_MOST_LINKS, max(2, self.draft.owners.unique().numel().bit_length() - 2))

    def _peel(self, review: Review, records: list[torch.Tensor]) -> None:
        """Take certified records out of the search. Their activations stay on as part of every fit."""
        self._certified += [Found(self.draft.tokens[slots].tolist(), 1.0, True) for slots in records]
        gone = torch.cat(records)
        taken = self.placement.counts(self.draft.tokens[gone], self.draft.positions[gone])
        self.placement = replace(self.placement, taken=taken)
        for span, units in zip(self.spans, review.units, strict=True):
            span.peeled = torch.cat([span.peeled, units[gone]])
        rest = torch.ones_like(self.draft.exact).index_fill_(0, gone, False).nonzero()[:, 0]
        self.draft = self.draft.select(rest)
        self.linker.follow(rest, self.draft)
        self._others, self._lowest_cost = [], math.inf
