"""Stage 5: moving each record's end to where its tokens stop explaining the gradient."""

from dataclasses import dataclass

import torch

from attacks._engine.lengths import SHORTEST
from attacks.untangle.draft import Draft

# While a record is mostly wrong, a poor fit is no sign that it has ended.
_CLEAN = 0.8
_MOST_GROWTH, _ROOM = 3, 6


@dataclass(frozen=True)
class Ends:
    token: int
    # For each position, what speaks for an end there.
    scores: torch.Tensor

    def move(self, draft: Draft, margins: torch.Tensor, total: int | None) -> tuple[Draft, torch.Tensor]:
        """Close again a record whose end token gave way to another, and cut off idle slots.

        `margins` says how far each slot's merit lies above the threshold. If the slots then fall short of
        `total`, the worst records get the rest. Also returns the old slot that each one is or grew from.
        """
        records = draft.records()
        scores = [self._scores(draft, slots, margins) for slots in records]
        lengths = [len(own) for own in scores]
        spare = sum(lengths) - (total or draft.size)
        for record in sorted(range(len(records)), key=lambda each: scores[each][-1] - scores[each].max()):
            best = int(scores[record].argmax())
            cut = lengths[record] - 1 - best
            if (
                margins[records[record][1 : max(best, len(records[record]) * 3 // 4)]] > 0
            ).float().mean() < _CLEAN:
                cut = min(cut, max(0, spare))
            lengths[record], spare = lengths[record] - cut, spare - cut
        if total and spare < 0:
            doubts = torch.stack([(margins[slots[1:-1]] <= 0).float().mean() for slots in records])
            for record in (doubts * torch.rand_like(doubts).sqrt()).argsort(descending=True).tolist():
                growth = min(_MOST_GROWTH, -spare, len(self.scores) - lengths[record]) * bool(doubts[record])
                lengths[record], spare = lengths[record] + growth, spare + growth
        return self._resized(draft, records, lengths)

    def stretch(self, draft: Draft) -> tuple[Draft, torch.Tensor]:
        """Give every record room, in case another holds its tail. What stays idle is cut off again."""
        records = draft.records()
        return self._resized(draft, records, [min(len(self.scores), len(slots) + _ROOM) for slots in records])

    def _scores(self, draft: Draft, slots: torch.Tensor, margins: torch.Tensor) -> torch.Tensor:
        """For each position at which the record could end. No exactly placed token may be lost."""
        is_end = draft.tokens[slots] == self.token
        count = len(slots) + int(not is_end[-1])
        scores = torch.cat([margins.new_zeros(1), margins[slots].cumsum(0)])[:count] + self.scores[:count]
        earliest = (draft.positions[slots] + ~is_end)[draft.exact[slots]].tolist()
        scores[: min(count - 1, max([SHORTEST - 1, *earliest]))] = -torch.inf
        return scores

    def _resized(
        self, draft: Draft, records: list[torch.Tensor], lengths: list[int]
    ) -> tuple[Draft, torch.Tensor]:
        ranges = [torch.arange(length, device=draft.tokens.device) for length in lengths]
        source = torch.cat(
            [slots[own.clamp_max(len(slots) - 1)] for slots, own in zip(records, ranges, strict=True)]
        )
        moved, positions = draft.select(source), torch.cat(ranges)
        last, was_end = positions.roll(-1) == 0, moved.tokens == self.token
        # Any token will do in a new slot, since repair takes it up next.
        text = draft.tokens[(draft.positions > 0) & (draft.tokens != self.token)]
        fillers = text[torch.randint(len(text), last.shape, device=text.device)]
        tokens = torch.where(last, self.token, torch.where(was_end, fillers, moved.tokens))
        exact = moved.exact & (tokens == moved.tokens) & (positions == moved.positions)
        return Draft(tokens, positions, moved.owners, exact), source
