"""Stage 5: moving each record's end to where its tokens stop explaining the gradient."""

from dataclasses import dataclass

import torch

from attacks._engine.lengths import SHORTEST
from attacks.untangle.draft import Draft
from attacks.untangle.reading import TokenCount

# While a record is mostly wrong, a poor fit is no sign that it has ended. Nor does it lose much at once.
_CLEAN, _KEPT = 0.8, 0.6
# Copies of a record add nothing to the count, so a slot that clearly fits is never cut for it.
_MOST_LOST = 1.0
_MOST_GROWTH, _ROOM = 3, 5
_SCORE_WEIGHT, _JITTER = 8.0, 0.5


@dataclass(frozen=True)
class Ends:
    token: int
    # For each position, what speaks for an end there.
    scores: torch.Tensor

    def move(self, draft: Draft, margins: torch.Tensor, count: TokenCount) -> tuple[Draft, torch.Tensor]:
        """Close again a record whose end token gave way to another, and cut off idle slots.

        `margins` says how far each slot's merit lies above the threshold. The slots are then brought
        to their `count`, if that is known. Also returns the old slot that each one is or grew from.
        """
        records = draft.records()
        scores = [self._scores(draft, slots, margins) for slots in records]
        lengths = [len(own) for own in scores]
        spare = sum(lengths) - (count.total or draft.size)
        for record in sorted(range(len(records)), key=lambda each: scores[each][-1] - scores[each].max()):
            best = int(scores[record].argmax())
            cut = lengths[record] - 1 - best
            if (
                best < _KEPT * lengths[record]
                or (margins[records[record][1:best]] > 0).float().mean() < _CLEAN
            ):
                cut = min(cut, max(0, spare))
            lengths[record], spare = lengths[record] - cut, spare - cut
        spare = sum(lengths) - count.fewest
        for _ in range(spare * count.is_exact):
            losses = torch.stack(
                [own[length - 1] - own[length - 2] for own, length in zip(scores, lengths, strict=True)]
            )
            lengths[int(losses.argmin())] -= bool(losses.min() < _MOST_LOST)
        if spare < 0:
            doubts = torch.stack([(margins[slots[1:-1]] <= 0).float().mean() for slots in records])
            for record in (doubts * torch.rand_like(doubts).sqrt()).argsort(descending=True).tolist():
                growth = min(_MOST_GROWTH, -spare, len(self.scores) - lengths[record]) * bool(doubts[record])
                lengths[record], spare = lengths[record] + growth, spare + growth
        return self._resized(draft, records, lengths)

    def stretch(self, draft: Draft, asked: torch.Tensor) -> tuple[Draft, torch.Tensor]:
        """Give room to the records whose ends are least sure, in case others hold their tails.

        `asked` is how much each slot's neighbours want an end there. What stays idle is cut off again.
        """
        records = draft.records()
        last = torch.stack([slots[-1] for slots in records])
        sureness = asked[last] / (asked.std() + 1e-12) + _SCORE_WEIGHT * self.scores[draft.positions[last]]
        jitter = _JITTER * sureness.std(correction=0) * torch.randn_like(sureness)
        grows = (sureness + jitter <= sureness.median()).tolist()
        lengths = [
            min(len(self.scores), len(slots) + _ROOM * own) for slots, own in zip(records, grows, strict=True)
        ]
        return self._resized(draft, records, lengths)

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
