"""Ends: moving each record's end to where its tokens stop explaining the gradient."""

from dataclasses import dataclass

import torch

from attacks._engine.lengths import SHORTEST
from attacks.untangle.draft import Draft
from attacks.untangle.reading import TokenCount

# A record is cut freely only if this share of its slots fit, and this share of its length stays.
_MIN_FITTING_SHARE, _MIN_KEPT_SHARE = 0.8, 0.6
# The rank counts duplicate records once, so a slot that scores above this is never cut to match it.
_MAX_SCORE_LOST = 1.0
_MAX_GROWTH, _STRETCH = 3, 5
_SCORE_WEIGHT, _JITTER = 8.0, 0.5


@dataclass(frozen=True)
class Ends:
    token: int
    # The weighted log odds of an end at each position.
    scores: torch.Tensor

    def move(self, draft: Draft, margins: torch.Tensor, count: TokenCount) -> tuple[Draft, torch.Tensor]:
        """Cut off slots that fit badly, and append an end token where repair replaced it.

        `margins` says how far each slot's score lies above the threshold. The slots are then brought
        to their `count`, if that is known. Also returns the old slot that each one is or grew from.
        """
        records = draft.records()
        scores = [self._scores(draft, slots, margins) for slots in records]
        lengths = [len(row) for row in scores]
        surplus = sum(lengths) - (count.total or draft.size)
        for record in sorted(
            range(len(records)), key=lambda record: scores[record][-1] - scores[record].max()
        ):
            best = int(scores[record].argmax())
            cut = lengths[record] - 1 - best
            if (
                best < _MIN_KEPT_SHARE * lengths[record]
                or (margins[records[record][1:best]] > 0).float().mean() < _MIN_FITTING_SHARE
            ):
                cut = min(cut, max(0, surplus))
            lengths[record], surplus = lengths[record] - cut, surplus - cut
        surplus = sum(lengths) - count.minimum
        for _ in range(surplus * count.is_exact):
            losses = torch.stack(
                [row[length - 1] - row[length - 2] for row, length in zip(scores, lengths, strict=True)]
            )
            lengths[int(losses.argmin())] -= bool(losses.min() < _MAX_SCORE_LOST)
        if surplus < 0:
            misfit_shares = torch.stack([(margins[slots[1:-1]] <= 0).float().mean() for slots in records])
            for record in (
                (misfit_shares * torch.rand_like(misfit_shares).sqrt()).argsort(descending=True).tolist()
            ):
                growth = min(_MAX_GROWTH, -surplus, len(self.scores) - lengths[record]) * bool(
                    misfit_shares[record]
                )
                lengths[record], surplus = lengths[record] + growth, surplus + growth
        return self._resized(draft, records, lengths)

    def stretch(self, draft: Draft, value_match: torch.Tensor) -> tuple[Draft, torch.Tensor]:
        """Lengthen the records whose ends are least certain, in case their tails are in other records.

        `value_match` is the evidence for an end token in each slot. `move` cuts off the slots not needed.
        """
        records = draft.records()
        last = torch.stack([slots[-1] for slots in records])
        confidence = (
            value_match[last] / (value_match.std() + 1e-12)
            + _SCORE_WEIGHT * self.scores[draft.positions[last]]
        )
        jitter = _JITTER * confidence.std(correction=0) * torch.randn_like(confidence)
        grows = (confidence + jitter <= confidence.median()).tolist()
        lengths = [
            min(len(self.scores), len(slots) + _STRETCH * grow)
            for slots, grow in zip(records, grows, strict=True)
        ]
        return self._resized(draft, records, lengths)

    def _scores(self, draft: Draft, slots: torch.Tensor, margins: torch.Tensor) -> torch.Tensor:
        """The score of ending at each position. An end that drops an exactly placed token is ruled out."""
        is_end = draft.tokens[slots] == self.token
        count = min(len(slots) + int(not is_end[-1]), len(self.scores))
        scores = torch.cat([margins.new_zeros(1), margins[slots].cumsum(0)])[:count] + self.scores[:count]
        earliest = (draft.positions[slots] + ~is_end)[draft.exact[slots]].tolist()
        scores[: min(count - 1, max([SHORTEST - 1, *earliest]))] = -torch.inf
        return scores

    def _resized(
        self, draft: Draft, records: list[torch.Tensor], lengths: list[int]
    ) -> tuple[Draft, torch.Tensor]:
        ranges = [torch.arange(length, device=draft.tokens.device) for length in lengths]
        source = torch.cat(
            [
                slots[positions.clamp_max(len(slots) - 1)]
                for slots, positions in zip(records, ranges, strict=True)
            ]
        )
        moved, positions = draft.select(source), torch.cat(ranges)
        last, was_end = positions.roll(-1) == 0, moved.tokens == self.token
        # Any token will do in a new slot, since repair takes it up next.
        text = draft.tokens[(draft.positions > 0) & (draft.tokens != self.token)]
        fillers = text[torch.randint(len(text), last.shape, device=text.device)]
        tokens = torch.where(last, self.token, torch.where(was_end, fillers, moved.tokens))
        exact = moved.exact & (tokens == moved.tokens) & (positions == moved.positions)
        return Draft(tokens, positions, moved.owners, exact), source
