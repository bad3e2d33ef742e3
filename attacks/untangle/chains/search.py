"""Rounds of chaining slots into records, and of finding how often each token occurs."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from attacks.untangle.certify import SearchState, certified_records, order_is_identified, uncertified_records
from attacks.untangle.chains.counting import Counts
from attacks.untangle.chains.evidence import NEAR, Context, Evidence, gather
from attacks.untangle.chains.rounding import balanced, chains
from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.encoder import Encoder
from attacks.untangle.evaluation import Evaluation
from attacks.untangle.repair import SCORE_MARGIN
from attacks.untangle.spans import Span

_STEPS = 3
_MOMENTUM, _STEP_SIZE, _INVERSE_TEMPERATURE, _JITTER = 0.9, 0.5, 0.6, 0.05
# An unused slot's score, as a share of a typical link's. It rises while too many slots are in use.
_IDLE, _IDLE_STEP, _MAX_IDLE = 0.3, 0.03, 0.8
# The slots that are kept, and those that are replaced in a round, as multiples of the tokens.
_SLOTS_PER_TOKEN, _TURNOVER = 1.1, 0.05
# The steps before a new slot may be replaced, and the directions that are read for each new slot.
_GRACE_STEPS, _DIRECTIONS = 6, 3
_MIN_SMOOTHING, _SMOOTHING_DECAY = 0.1, 0.9
# A ridge above the activations' variance would hide their contexts.
_MAX_RIDGE, _RIDGE_SHARE = 0.05, 0.4
_RESTART_AFTER, _RESTART_KEPT, _RESTART_SMOOTHING = 2, 0.1, 0.5
_FORBIDDEN = -1e6


class ChainSearch(SearchState):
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
        self._ridge = min(_MAX_RIDGE, _RIDGE_SHARE * self.counts.variance + 1e-5)
        repeats = self.counts.repeats(round(_SLOTS_PER_TOKEN * total) - len(words) - 2 * records)
        self.tokens = torch.cat([words.new_tensor(special).repeat(records), words, repeats])
        size = len(self.tokens)
        self._certain_tokens: set[int] = set()
        self._idle = _IDLE
        self.ages = torch.zeros_like(self.tokens)
        self.links = encoder.words.new_zeros(size, size)
        self.follows = balanced(self._scores().fill_diagonal_(_FORBIDDEN))
        self.records: list[list[int]] = []
        self._smoothing, self._scale, self._threshold = 1.0, 0.0, math.inf

    @property
    def solved(self) -> bool:
        return not (self.tokens == self.special.start).any()

    def round(self) -> None:
        self.rounds += 1
        if self.idle_rounds and self.idle_rounds % _RESTART_AFTER == 0:
            # Restart with most of the evidence forgotten. The best answer so far is kept.
            self.links *= _RESTART_KEPT
            self._smoothing = _RESTART_SMOOTHING
        for step in range(_STEPS):
            self._step(recount=not step)
        evaluation = self._evaluate()
        self._threshold = min(self._threshold, float(evaluation.scores.median()) + SCORE_MARGIN)
        proven = certified_records(evaluation, self.special, self.certified)
        if certified := [slots for slots in proven if order_is_identified(evaluation, slots)]:
            self._remove_certified(evaluation, certified)
            if self.solved:
                return
            evaluation = self._evaluate()
        if self.improves(evaluation.cost):
            self.others = uncertified_records(evaluation, self._threshold)

    def _step(self, recount: bool) -> None:
        evidence = gather(self.encoder, self.spans, self.tokens, self._context(), self._ridge)
        self._scale = self._scale or float(evidence.links.std()) or 1.0
        self.links.mul_(_MOMENTUM).add_(evidence.links, alpha=1 / self._scale)
        self.links += _JITTER * torch.randn_like(self.links)
        self.ages += 1
        if recount:
            self._recount(evidence)
        scores = self._scores()
        self.follows.lerp_(balanced(_INVERSE_TEMPERATURE * scores), _STEP_SIZE)
        starts = (self.tokens == self.special.start).nonzero()[:, 0]
        self.records = chains(scores.double().cpu().numpy(), starts.cpu().numpy())
        surplus = sum(map(len, self.records)) - self.total
        self._idle = min(_MAX_IDLE, max(_IDLE, self._idle + _IDLE_STEP * max(-1, min(1, surplus))))
        self._smoothing = max(_MIN_SMOOTHING, self._smoothing * _SMOOTHING_DECAY)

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
        smoothing = torch.where(owners < 0, 1.0, self._smoothing)[:, None]
        placed = (owners[:, None] == owners) & ((positions[:, None] - positions).abs() > NEAR)
        records = int(starts.sum())
        share = torch.where(starts | ends, 1.0, max(0.1, 1 - 2 * NEAR * records / len(owners))) / records
        return Context(follows, placed * (1 - smoothing), (smoothing * share).fill_diagonal_(0), positions)

    def _recount(self, evidence: Evidence) -> None:
        """Replaces the repeats that explain least by tokens with high leverage on the residual."""
        ordinary = ~torch.isin(self.tokens, self.tokens.new_tensor(self.special))
        ranked = (evidence.leave_one_out - self.follows.diagonal()).argsort()
        order = ranked[(self._is_spare() & ordinary & (self.ages >= _GRACE_STEPS))[ranked]].tolist()
        weakest = {int(self.tokens[slot]): slot for slot in reversed(order)}
        gone = sorted(weakest.values(), key=order.index)[: math.ceil(_TURNOVER * self.total)]
        count = max(
            0, min(len(gone), math.ceil(_SLOTS_PER_TOKEN * self.total) - len(self.tokens) + len(gone))
        )
        leverage = self.counts.leverage(evidence.units, _DIRECTIONS * len(gone))
        added = self.counts.words[leverage.topk(min(count, len(leverage))).indices]
        # A new slot starts from what the others of its token have in common.
        siblings = F.normalize((added[:, None] == self.tokens).float(), p=1)
        mixing = torch.cat([torch.eye(len(self.tokens), device=added.device), siblings])
        self.links = mixing @ self.links @ mixing.T
        self.follows = F.pad(self.follows, (0, len(added), 0, len(added)))
        self.tokens, self.ages = torch.cat([self.tokens, added]), F.pad(self.ages, (0, len(added)))
        self._drop(self.tokens.new_tensor(gone))

    def _drop(self, gone: torch.Tensor) -> None:
        slots = torch.ones_like(self.tokens).index_fill_(0, gone, 0).nonzero()[:, 0]
        self.tokens, self.ages = self.tokens[slots], self.ages[slots]
        self.links, self.follows = self.links[slots][:, slots], self.follows[slots][:, slots]
        place = {slot: index for index, slot in enumerate(slots.tolist())}
        self.records = [
            kept for record in self.records if (kept := [place[slot] for slot in record if slot in place])
        ]

    def _evaluate(self) -> Evaluation:
        rows = [
            (slot, position, owner)
            for owner, record in enumerate(self.records)
            for position, slot in enumerate(record)
        ]
        slots, positions, owners = self.tokens.new_tensor(rows).T
        draft = Draft(self.tokens[slots], positions, owners, torch.zeros_like(slots, dtype=torch.bool))
        return Evaluation(self.encoder, self.spans, draft, self._ridge / 5)

    def _remove_certified(self, evaluation: Evaluation, certified: list[torch.Tensor]) -> None:
        gone = self.certify(evaluation, certified)
        self._certain_tokens.update(evaluation.draft.tokens[gone].tolist())
        self.total -= len(gone)
        slots = self.tokens.new_tensor([slot for record in self.records for slot in record])[gone]
        self._drop(slots)
