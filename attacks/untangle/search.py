"""The search: rounds of linking, certification and repair, and the best answer so far."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from attacks.untangle.anchors.records import AnchoredRecords
from attacks.untangle.certify import Recovered, SearchState, certified_records, uncertified_records
from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.encoder import Encoder
from attacks.untangle.ends import Ends
from attacks.untangle.evaluation import Evaluation
from attacks.untangle.linking import Linker
from attacks.untangle.placement import Placement
from attacks.untangle.reading import TokenCount, typical_values
from attacks.untangle.repair import PRIOR_WEIGHT, Calibration, repair
from attacks.untangle.shifts import realigned
from attacks.untangle.spans import DistortedSpan, Span

# A batch that is too large for certificates starts on this many layers, for faster early rounds.
_FIRST_LAYERS = 2
# After the first rounds, every third one shifts runs, and the next stretches records if it is idle.
_FIRST_ROUNDS, _CYCLE = 4, 3
# Linking keeps a number for each layer, head and pair of slots. This many take 2 GB.
_MAX_ATTENTION_ENTRIES = 500_000_000
# The rounds in which the gains of a distorted gradient are fitted again, on a better draft.
_REFIT_ROUNDS = (2, 6)


class Search(SearchState):
    _stretched = _is_settled = False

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
        """If `anchored` is given, `draft` must be its draft."""
        super().__init__(special, [Recovered(draft.tokens[slots].tolist(), 0.0) for slots in draft.records()])
        spans = spans[
            : max(_FIRST_LAYERS, _MAX_ATTENTION_ENTRIES // (encoder.layers[0].heads * draft.size**2))
        ]
        self._encoder, self._spans, self.placement, self.draft = encoder, spans, placement, draft
        self.lengths_known, self._count = lengths_known, count
        self.linker = Linker(draft, special.end, count.is_exact)
        self._distorted = any(isinstance(span, DistortedSpan) for span in spans)
        starts_shallow = draft.size > encoder.width and not (self._distorted or encoder.outputs or anchored)
        self._read(_FIRST_LAYERS if starts_shallow else len(spans))
        end_probs = placement.probs[placement.tokens == special.end][0]
        self._ends, self._calibration = Ends(special.end, PRIOR_WEIGHT * end_probs.logit(0.02)), Calibration()
        self._anchored = anchored
        if anchored and (evaluation := self._certified(self._evaluate())):
            self.improves(evaluation.cost)
            self.linker.warm_start(self.draft, anchored.reliable[self.draft.owners])
            certain = [record.tokens for record in self.certified]
            self.others = list(anchored.found)
            for tokens in certain:
                self.others.remove(next(record for record in self.others if record.tokens == tokens))

    @property
    def solved(self) -> bool:
        return not self.draft.size or self._is_settled

    def round(self) -> None:
        self.rounds += 1
        before = self.draft.texts()
        if self.idle_rounds > 1 and len(self.spans) < len(self._spans):
            self._read(len(self._spans))
        if self._distorted and self.rounds in _REFIT_ROUNDS:
            self._refit_gains()
        rows = self.placement.rows_of(self.draft.tokens)
        different_steps = self.placement.different_steps(rows, rows)
        same_group = (
            self._anchored.same_group(self.draft) if self._anchored else torch.zeros_like(different_steps)
        )
        self.draft = self.linker.step(self.draft, self.encoder, self.spans, different_steps, same_group)
        if not (evaluation := self._certified(self._evaluate())):
            return
        turn = self.rounds % _CYCLE if self.rounds > _FIRST_ROUNDS and not self.lengths_known else None
        if turn == 0:
            evaluation = self._shifted(evaluation)
        value_match = self.linker.value_descent @ self._values.T
        repaired = repair(
            evaluation, self.placement, value_match, self.special, self._calibration, not self.lengths_known
        )
        self._calibration, self.draft = repaired.calibration, repaired.draft
        # A stretched draft has extra slots, so its cost cannot be compared.
        if self.improves(math.inf if self._stretched else evaluation.cost):
            self.others = uncertified_records(evaluation, self._calibration.threshold)
        if not self.lengths_known:
            count = self._count._replace(minimum=self._count.minimum - len(self.spans[0].certified_units))
            self._set_draft(*self._ends.move(self.draft, self._calibration.margins(repaired.scores), count))
        # With as many slots as the spans count, each fitting and none changed, nothing is left to do.
        self._is_settled = (
            (self.lengths_known or self._count.is_exact)
            and self._fits_throughout(evaluation)
            and before == evaluation.draft.texts() == self.draft.texts()
        )
        self._stretched = turn == 1 and self.idle_rounds > 0
        if self._stretched:
            end = self._values[self.placement.tokens == self.special.end][0]
            self._set_draft(
                *self._ends.stretch(self.draft, F.normalize(self.linker.value_descent, dim=1) @ end)
            )

    def _fits_throughout(self, evaluation: Evaluation) -> bool:
        text = (evaluation.draft.positions > 0) & (evaluation.draft.tokens != self.special.end)
        is_best = evaluation.cost <= self.lowest_cost and len(self.spans) == len(self._spans)
        return is_best and bool((evaluation.scores[text] > self._calibration.threshold).all())

    def _certified(self, evaluation: Evaluation) -> Evaluation | None:
        """Removes the records that can be certified, and evaluates the rest, if there are any."""
        if len(self.spans) < len(self._spans):
            return evaluation
        anchors = [self._anchored.proves] if self._anchored else []
        if not (proven := certified_records(evaluation, self.special, self.certified, *anchors)):
            return evaluation
        self._remove_certified(evaluation, proven)
        return None if self.solved else self._evaluate()

    def _read(self, depth: int) -> None:
        self.encoder, self.spans = self._encoder.first_layers(depth), self._spans[:depth]
        self._values, self.lowest_cost = typical_values(self.encoder, self.placement.tokens), math.inf

    def _refit_gains(self) -> None:
        found = self.encoder.run(self.draft.tokens, self.draft.positions, self.draft.owners)
        for span, activations in zip(self.spans, found.activations, strict=True):
            if isinstance(span, DistortedSpan):
                span.learn(activations)
        self.lowest_cost = math.inf

    def _evaluate(self) -> Evaluation:
        return Evaluation(self.encoder, self.spans, self.draft)

    def _shifted(self, evaluation: Evaluation) -> Evaluation:
        draft, sources = realigned(evaluation, self.placement, self._calibration)
        if len(sources) == self.draft.size and torch.equal(draft.positions, self.draft.positions[sources]):
            return evaluation
        self._set_draft(draft, sources)
        return self._evaluate()

    def _set_draft(self, draft: Draft, sources: torch.Tensor) -> None:
        self.draft = draft
        self.linker.follow(sources, draft)

    def _remove_certified(self, evaluation: Evaluation, records: list[torch.Tensor]) -> None:
        gone = self.certify(evaluation, records)
        taken = self.placement.counts(self.draft.tokens[gone], self.draft.positions[gone])
        self.placement = replace(self.placement, taken=taken)
        rest = torch.ones_like(self.draft.exact).index_fill_(0, gone, False).nonzero()[:, 0]
        self._set_draft(self.draft.select(rest), rest)
