"""Rounds of chaining slots into records, and of finding how often each token occurs."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from attacks.untangle.certify import Answer, certified_records, order_shows, uncertified_records
from attacks.untangle.chains.counting import Counts
from attacks.untangle.chains.evidence import NEAR, Context, Evidence, gather
from attacks.untangle.chains.rounding import balanced, chains
from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.encoder import Encoder
from attacks.untangle.review import Review
from attacks.untangle.spans import Span

_STEPS = 3
_MEMORY, _STEP, _SHARPNESS, _JITTER = 0.9, 0.5, 0.6, 0.05
# What an idle slot earns, as a share of a typical link's evidence. It rises while too many are in use.
_IDLE, _IDLE_STEP, _MOST_IDLE = 0.3, 0.03, 0.8
# Slots beyond the batch's tokens, and those that change in a round, as shares of the tokens.
_ROOM, _TURNOVER = 1.1, 0.05
# The steps that a new slot has to find its place, and the directions that are read for each new one.
_YOUNG, _DIRECTIONS = 6, 3
_LEAST_DOUBT, _DOUBT_DECAY = 0.1, 0.9
# A ridge above the activations' variance would hide their contexts.
_LARGEST_RIDGE, _RIDGE_SHARE = 0.05, 0.4
_STALLED, _KEPT, _DOUBT_AGAIN = 2, 0.1, 0.5
_FORBIDDEN = -1e6
_CLEARLY_BETTER = 0.1


class ChainSearch(Answer):
    def __init__(
        self,
        encoder: Encoder,
        spans: Sequence[Span],
        words: torch.Tensor,
        special: SpecialTokens,
        records: int,
        total: int,
    ) -> None:
        """`words` has each ordinary token once, and `total` is about the number of the batch's tokens."""
        super().__init__(special, [])
        self.encoder, self.spans, self.total = encoder, spans, total
        self.counts = Counts(encoder, spans[0], words, special)
        self._ridge = min(_LARGEST_RIDGE, _RIDGE_SHARE * self.counts.variance + 1e-5)
        repeats = self.counts.repeats(round(_ROOM * total) - len(words) - 2 * records)
        self.tokens = torch.cat([words.new_tensor(special).repeat(records), words, repeats])
        size = len(self.tokens)
        self._certain_tokens: set[int] = set()
        self._idle = _IDLE
        self.ages = torch.zeros_like(self.tokens)
        self.links = encoder.words.new_zeros(size, size)
        self.follows = balanced(self._scores().fill_diagonal_(_FORBIDDEN))
        self.records: list[list[int]] = []
        self._doubt, self._scale, self._threshold = 1.0, 0.0, math.inf

    @property
    def solved(self) -> bool:
        return not (self.tokens == self.special.start).any()

    def round(self) -> None:
        self.rounds += 1
        if self.idle_rounds and self.idle_rounds % _STALLED == 0:
            # Start afresh from a faint memory. The best answer so far is kept.
            self.links *= _KEPT
            self._doubt = _DOUBT_AGAIN
        for step in range(_STEPS):
            self._step(recount=not step)
        review = self._review()
        self._threshold = min(self._threshold, float(review.merits.median()) + _CLEARLY_BETTER)
        proven = certified_records(review, self.special, self.certified)
        if certified := [slots for slots in proven if order_shows(review, slots)]:
            self._peel(review, certified)
            if self.solved:
                return
            review = self._review()
        if self.improves(review.cost):
            self.others = uncertified_records(review, self._threshold)

    def _step(self, recount: bool) -> None:
        evidence = gather(self.encoder, self.spans, self.tokens, self._context(), self._ridge)
        self._scale = self._scale or float(evidence.links.std()) or 1.0
        self.links.mul_(_MEMORY).add_(evidence.links, alpha=1 / self._scale)
        self.links += _JITTER * torch.randn_like(self.links)
        self.ages += 1
        if recount:
            self._recount(evidence)
        scores = self._scores()
        self.follows.lerp_(balanced(_SHARPNESS * scores), _STEP)
        starts = (self.tokens == self.special.start).nonzero()[:, 0]
        self.records = chains(scores.double().cpu().numpy(), starts.cpu().numpy())
        surplus = sum(map(len, self.records)) - self.total
        self._idle = min(_MOST_IDLE, max(_IDLE, self._idle + _IDLE_STEP * max(-1, min(1, surplus))))
        self._doubt = max(_LEAST_DOUBT, self._doubt * _DOUBT_DECAY)

    def _scores(self) -> torch.Tensor:
        """An end leads to a start, and nothing else does. Only a token that has another slot may be idle."""
        ends, starts = self.tokens == self.special.end, self.tokens == self.special.start
        scores = self.links * ~ends[:, None]
        scores.masked_fill_((ends[:, None] != starts) | (starts[:, None] & ends), _FORBIDDEN)
        may_idle = self._is_spare() & ~ends & ~starts
        scores.diagonal().copy_(torch.where(may_idle, self._idle * scores.amax(1).median(), _FORBIDDEN))
        return scores

    def _is_spare(self) -> torch.Tensor:
        certain = torch.isin(self.tokens, self.tokens.new_tensor(list(self._certain_tokens)))
        return certain | ((self.tokens[:, None] == self.tokens).sum(1) > 1)

    def _context(self) -> Context:
        ends, starts = self.tokens == self.special.end, self.tokens == self.special.start
        follows = (self.follows * ~ends[:, None]).fill_diagonal_(0)
        owners, positions = torch.full_like(self.tokens, -1), torch.zeros_like(self.tokens)
        for owner, slots in enumerate(self.records):
            owners[slots], positions[slots] = owner, torch.arange(len(slots), device=owners.device)
        doubt = torch.where(owners < 0, 1.0, self._doubt)[:, None]
        placed = (owners[:, None] == owners) & ((positions[:, None] - positions).abs() > NEAR)
        records = int(starts.sum())
        share = torch.where(starts | ends, 1.0, max(0.1, 1 - 2 * NEAR * records / len(owners))) / records
        return Context(follows, placed * (1 - doubt), (doubt * share).fill_diagonal_(0), positions)

    def _recount(self, evidence: Evidence) -> None:
        """Spare slots that explain least give way to tokens that the span has more of."""
        ordinary = ~torch.isin(self.tokens, self.tokens.new_tensor(self.special))
        ranked = (evidence.needed - self.follows.diagonal()).argsort()
        order = ranked[(self._is_spare() & ordinary & (self.ages >= _YOUNG))[ranked]].tolist()
        weakest = {int(self.tokens[slot]): slot for slot in reversed(order)}
        gone = sorted(weakest.values(), key=order.index)[: math.ceil(_TURNOVER * self.total)]
        count = max(0, min(len(gone), math.ceil(_ROOM * self.total) - len(self.tokens) + len(gone)))
        leverage = self.counts.leverage(evidence.units, _DIRECTIONS * len(gone))
        born = self.counts.words[leverage.topk(min(count, len(leverage))).indices]
        # A new slot starts from what the others of its token have in common.
        siblings = F.normalize((born[:, None] == self.tokens).float(), p=1)
        mixing = torch.cat([torch.eye(len(self.tokens), device=born.device), siblings])
        self.links = mixing @ self.links @ mixing.T
        self.follows = F.pad(self.follows, (0, len(born), 0, len(born)))
        self.tokens, self.ages = torch.cat([self.tokens, born]), F.pad(self.ages, (0, len(born)))
        self._drop(self.tokens.new_tensor(gone))

    def _drop(self, gone: torch.Tensor) -> None:
        slots = torch.ones_like(self.tokens).index_fill_(0, gone, 0).nonzero()[:, 0]
        self.tokens, self.ages = self.tokens[slots], self.ages[slots]
        self.links, self.follows = self.links[slots][:, slots], self.follows[slots][:, slots]
        place = {slot: index for index, slot in enumerate(slots.tolist())}
        self.records = [
            own for record in self.records if (own := [place[each] for each in record if each in place])
        ]

    def _review(self) -> Review:
        rows = [
            (slot, position, owner)
            for owner, record in enumerate(self.records)
            for position, slot in enumerate(record)
        ]
        slots, positions, owners = self.tokens.new_tensor(rows).T
        draft = Draft(self.tokens[slots], positions, owners, torch.zeros_like(slots, dtype=torch.bool))
        return Review(self.encoder, self.spans, draft, self._ridge / 5)

    def _peel(self, review: Review, certified: list[torch.Tensor]) -> None:
        gone = self.certify(review, certified)
        self._certain_tokens.update(review.draft.tokens[gone].tolist())
        self.total -= len(gone)
        slots = self.tokens.new_tensor([slot for record in self.records for slot in record])[gone]
        self._drop(slots)
