"""Rounds of linking, repair and peeling, and the best answer that they have reached."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from attacks.untangle.anchors.records import AnchoredRecords
from attacks.untangle.certify import Answer, Found, certified_records, uncertified_records
from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.encoder import Encoder
from attacks.untangle.ends import Ends
from attacks.untangle.linking import Linker
from attacks.untangle.placement import Placement
from attacks.untangle.reading import TokenCount, typical_values
from attacks.untangle.repair import PRIOR_MERIT, Yardstick, repair
from attacks.untangle.review import Review
from attacks.untangle.shifts import realigned
from attacks.untangle.spans import DistortedSpan, Span

# A batch that is too large for certificates starts on this many layers, which do more in the same time.
_FIRST_LAYERS = 2
# After the first rounds, every third one shifts runs, and the next stretches records if it is idle.
_FIRST_ROUNDS, _CYCLE = 4, 3
# Linking keeps a number for each layer, head and pair of slots. This many take 2 GB.
_MOST_SHARES = 500_000_000
# The rounds in which a distortion is learned anew, from a better draft.
_RELEARN = (2, 6)


class Search(Answer):
    _stretched = False

    def __init__(
        self,
        encoder: Encoder,
        spans: Sequence[Span],
        placement: Placement,
        draft: Draft,
        special: SpecialTokens,
        lengths_known: bool,
        count: TokenCount,
        anchored: AnchoredRecords | None = None,
    ) -> None:
        """With `anchored`, the `draft` is theirs."""
        super().__init__(special, [Found(draft.tokens[slots].tolist(), 0.0) for slots in draft.records()])
        spans = spans[: max(_FIRST_LAYERS, _MOST_SHARES // (encoder.layers[0].heads * draft.size**2))]
        self._encoder, self._spans, self.placement, self.draft = encoder, spans, placement, draft
        self.lengths_known, self._count = lengths_known, count
        self.linker = Linker(draft, special.end, count.is_exact)
        self._distorted = any(isinstance(span, DistortedSpan) for span in spans)
        starts_shallow = draft.size > encoder.width and not (self._distorted or encoder.outputs or anchored)
        self._read(_FIRST_LAYERS if starts_shallow else len(spans))
        end_probs = placement.probs[placement.tokens == special.end][0]
        self._ends, self._yardstick = Ends(special.end, PRIOR_MERIT * end_probs.logit(0.02)), Yardstick()
        self._anchored = anchored
        if anchored and (review := self._certified(self._review())):
            self.improves(review.cost)
            self.linker.start_over(self.draft, anchored.sound[self.draft.owners])
            certain = [each.tokens for each in self.certified]
            self.others = list(anchored.found)
            for tokens in certain:
                self.others.remove(next(each for each in self.others if each.tokens == tokens))

    @property
    def solved(self) -> bool:
        return not self.draft.size

    def round(self) -> None:
        self.rounds += 1
        if self.idle_rounds > 1 and len(self.spans) < len(self._spans):
            self._read(len(self._spans))
        if self._distorted and self.rounds in _RELEARN:
            self._relearn()
        rows = self.placement.rows_of(self.draft.tokens)
        apart = self.placement.apart(rows, rows)
        together = self._anchored.together(self.draft) if self._anchored else torch.zeros_like(apart)
        self.draft = self.linker.step(self.draft, self.encoder, self.spans, apart, together)
        if not (review := self._certified(self._review())):
            return
        turn = self.rounds % _CYCLE if self.rounds > _FIRST_ROUNDS and not self.lengths_known else None
        if turn == 0:
            review = self._shifted(review)
        asked = self.linker.wanted @ self._values.T
        repaired = repair(
            review, self.placement, asked, self.special, self._yardstick, not self.lengths_known
        )
        self._yardstick, self.draft = repaired.yardstick, repaired.draft
        # The spare slots of a stretch would flatter the cost.
        if self.improves(math.inf if self._stretched else review.cost):
            self.others = uncertified_records(review, self._yardstick.threshold)
        if not self.lengths_known:
            count = self._count._replace(fewest=self._count.fewest - len(self.spans[0].peeled))
            self._go_on_with(*self._ends.move(self.draft, self._yardstick.margins(repaired.merits), count))
        self._stretched = turn == 1 and self.idle_rounds > 0
        if self._stretched:
            end = self._values[self.placement.tokens == self.special.end][0]
            self._go_on_with(*self._ends.stretch(self.draft, F.normalize(self.linker.wanted, dim=1) @ end))

    def _certified(self, review: Review) -> Review | None:
        """Takes out the records that the gradient proves, and reviews the rest, if there are any."""
        if len(self.spans) < len(self._spans):
            return review
        anchors = [self._anchored.proves] if self._anchored else []
        if not (proven := certified_records(review, self.special, self.certified, *anchors)):
            return review
        self._peel(review, proven)
        return None if self.solved else self._review()

    def _read(self, depth: int) -> None:
        self.encoder, self.spans = self._encoder.first_layers(depth), self._spans[:depth]
        self._values, self.lowest_cost = typical_values(self.encoder, self.placement.tokens), math.inf

    def _relearn(self) -> None:
        found = self.encoder.run(self.draft.tokens, self.draft.positions, self.draft.owners)
        for span, activations in zip(self.spans, found.activations, strict=True):
            if isinstance(span, DistortedSpan):
                span.learn(activations)
        self.lowest_cost = math.inf

    def _review(self) -> Review:
        return Review(self.encoder, self.spans, self.draft)

    def _shifted(self, review: Review) -> Review:
        draft, sources = realigned(review, self.placement, self._yardstick)
        if len(sources) == self.draft.size and torch.equal(draft.positions, self.draft.positions[sources]):
            return review
        self._go_on_with(draft, sources)
        return self._review()

    def _go_on_with(self, draft: Draft, sources: torch.Tensor) -> None:
        self.draft = draft
        self.linker.follow(sources, draft)

    def _peel(self, review: Review, records: list[torch.Tensor]) -> None:
        gone = self.certify(review, records)
        taken = self.placement.counts(self.draft.tokens[gone], self.draft.positions[gone])
        self.placement = replace(self.placement, taken=taken)
        rest = torch.ones_like(self.draft.exact).index_fill_(0, gone, False).nonzero()[:, 0]
        self._go_on_with(self.draft.select(rest), rest)
