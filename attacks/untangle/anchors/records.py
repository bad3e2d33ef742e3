"""From anchors to a draft of the whole batch."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment

from attacks._engine.lengths import SHORTEST
from attacks.untangle.anchors.equation import Anchors, Equation
from attacks.untangle.anchors.ordering import ordered
from attacks.untangle.anchors.proof import errors, proves
from attacks.untangle.anchors.sweeps import Sweeps
from attacks.untangle.certify import Found, uncertified
from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.placement import Placement
from fedsim import AttackContext

_SWEEPS, _PASSES = 3, 3
# A record is ordered again if its error fell to this share, or is this small.
_PROGRESS, _CLOSE = 0.9, 0.05
# An anchor with this multiple of the best one's error is left out. It may stand in two records.
_MISFIT = 5.0
# How many of a record's likeliest tokens may fill a position, and the share of the prior in its beliefs.
_CHOICES, _DOUBT = 3, 1e-3
# Beliefs count fully where they explain this share of the anchors' gradients, and are sound at half of that.
_TRUSTED, _SOUND = 0.4, 0.5
# A missing token may take a slot of less belief than this. The weights of that belief and of another step.
_KEPT, _HELD, _APART = 0.9, 4.0, 10.0
_SUREST, _PROVEN = 0.995, 1e6


class AnchoredRecords:
    def __init__(
        self,
        equation: Equation,
        anchors: Anchors,
        placement: Placement,
        special: SpecialTokens,
        lengths: Sequence[int],
        granted: bool,
        context: AttackContext,
    ) -> None:
        """`lengths` are those of all records, in any order: `granted`, or else a guess."""
        self._equation, self._anchors, self._placement, self._special = equation, anchors, placement, special
        self._start, self._end = placement.rows_of(placement.tokens.new_tensor(special)).tolist()
        self._ordinary = ~torch.isin(placement.tokens, placement.tokens.new_tensor(special))
        # For each record that has anchors: those, and its beliefs, with the axes (token, position).
        self._members: list[Anchors] = []
        self._beliefs: list[torch.Tensor] = []
        self._group(len(lengths))
        self._order(context)
        explained = [
            1 - errors(equation, members, self._likeliest(beliefs)).median().square()
            for members, beliefs in zip(self._members, self._beliefs, strict=True)
        ]
        self._trust = (torch.stack(explained) / _TRUSTED).clamp(0, 1)
        # For each record of the draft, whether it is likely to be mostly right.
        self.sound = F.pad(self._trust, (0, len(lengths) - len(explained))) > _SOUND
        self.draft = self._draft(lengths, granted)
        self.found = self._found(self.draft)

    def proves(self, tokens: torch.Tensor) -> bool:
        return proves(self._equation, self._anchors, self._placement.rows_of(tokens))

    def together(self, draft: Draft) -> torch.Tensor:
        """The pairs of slots that hold anchors of one group."""
        groups = torch.full_like(self._placement.exact, -1, dtype=torch.long)
        for group, anchors in enumerate(self._members):
            groups[anchors.rows, anchors.positions] = group
        own = groups[self._placement.rows_of(draft.tokens), draft.positions]
        return (own[:, None] == own) & (own >= 0) & (draft.positions[:, None] != draft.positions)

    def completed(self) -> list[Found]:
        """`found`, with the tokens that it lacks in place of its least likely ones."""
        placement, draft = self._placement, self.draft
        rows, odds = placement.rows_of(draft.tokens), placement.probs + placement.rates
        missing = (self._ordinary & (rows.bincount(minlength=len(odds)) == 0)).nonzero()[:, 0]
        beliefs, apart = odds.new_zeros(draft.size), odds.new_zeros(len(missing), draft.size)
        for slots, own, anchors in zip(draft.records(), self._beliefs, self._members, strict=False):
            beliefs[slots] = own[rows[slots], draft.positions[slots]]
            apart[:, slots] = placement.apart(missing, anchors.rows).float().mean(1, keepdim=True)
        # A token's likeliest copy stays.
        ranks = beliefs.argsort().argsort()
        is_repeat = ranks < ranks.new_zeros(len(odds)).scatter_reduce_(0, rows, ranks, "amax")[rows]
        is_repeat &= ~draft.exact.new_tensor([each.certified for each in self.found])[draft.owners]
        free = (self._ordinary[rows] & is_repeat & ~draft.exact & (beliefs < _KEPT)).nonzero()[:, 0]
        gains = F.normalize(odds[missing], p=1)[:, draft.positions].log() - _APART * apart - _HELD * beliefs
        tokens, slots = linear_sum_assignment(gains[:, free].cpu().numpy(), maximize=True)
        filled = draft.tokens.index_put((free[slots],), placement.tokens[missing[tokens]])
        return self._found(draft._replace(tokens=filled))

    def _group(self, records: int) -> None:
        sweeps = Sweeps(self._equation, self._anchors, self._placement, self._special)
        sweeps.sweep()
        for _ in range(1, _SWEEPS):
            sweeps.regroup(records)
            sweeps.sweep()
        for group in sweeps.groups.bincount().argsort(descending=True)[:records]:
            members = (sweeps.groups == group).nonzero()[:, 0]
            self._members.append(self._anchors.select(members))
            self._beliefs.append(sweeps.beliefs(int(members[0])))

    def _draft(self, lengths: Sequence[int], granted: bool) -> Draft:
        """Records without anchors take the `lengths` that the others leave, and the tokens."""
        placement, own = self._placement, [len(self._likeliest(each)) for each in self._beliefs]
        matched = linear_sum_assignment([[(each - length) ** 2 for length in lengths] for each in own])[1]
        own = [lengths[each] for each in matched] if granted else own
        own += [length for index, length in enumerate(lengths) if index not in matched]
        ends = placement.tokens.new_tensor(own) - 1
        table = ends.new_full((len(own), max(own)), self._end)
        table[:, 0] = self._start
        for position in range(1, max(own) - 1):
            table[ends > position, position] = self._column(position, ends > position)
        owners, positions = (torch.arange(max(own), device=ends.device) <= ends[:, None]).nonzero().T
        rows = table[owners, positions]
        cells = rows * max(own) + positions
        exact = placement.exact[rows, positions] & (cells.bincount()[cells] == 1)
        return Draft(placement.tokens[rows], positions, owners, exact | (positions == 0))

    def _found(self, draft: Draft) -> list[Found]:
        """Confidence is the mean belief in a record's tokens, as far as its anchors are trusted."""
        found: list[Found] = []
        for record, slots in enumerate(draft.records()):
            tokens, belief = draft.tokens[slots], 0.0
            if record < len(self._beliefs):
                cells = self._placement.rows_of(tokens), draft.positions[slots]
                belief = float(
                    self._beliefs[record][cells][1:-1].mean().nan_to_num().clamp_max(1) * self._trust[record]
                )
            proven = Found(tokens.tolist(), 1.0, True)
            is_new = proven not in found and self.proves(tokens)
            found.append(proven if is_new else uncertified(proven.tokens, belief))
        return found

    def _column(self, position: int, alive: torch.Tensor) -> torch.Tensor:
        """A token for each record. The placement speaks for one copy of a token, and wants that one used."""
        probs, rates = self._placement.probs[:, position], self._placement.rates[:, position]
        prior, most = F.normalize((probs + rates) * self._ordinary, p=1, dim=0), int(self._ordinary.sum())
        own = [each[:, position] * self._ordinary for each in self._beliefs]
        beliefs = torch.stack(own + [prior] * (len(alive) - len(own)))[alive] + _DOUBT * prior
        choices = beliefs.topk(min(_CHOICES, most)).indices.flatten()
        firsts = torch.cat([choices, prior.topk(min(len(beliefs), most)).indices]).unique()
        bonus = torch.cat([-(1 - _SUREST * probs[firsts]).log(), (rates / (probs + rates))[choices].log()])
        rows = torch.cat([firsts, choices])
        return rows[linear_sum_assignment((beliefs[:, rows].log() + bonus).cpu().numpy(), maximize=True)[1]]

    def _order(self, context: AttackContext) -> None:
        equation, placement, unsettled = self._equation, self._placement, list(range(len(self._beliefs)))
        every = torch.arange(len(placement.tokens), device=placement.tokens.device)
        anywhere = equation.keys(every, torch.full_like(every, placement.longest // 3))
        for _ in range(_PASSES):
            waiting, unsettled = unsettled, []
            for record in waiting:
                if context.out_of_time():
                    return
                anchors, beliefs = self._members[record], self._beliefs[record]
                rows = self._likeliest(beliefs)
                before = errors(equation, anchors, rows)
                if not (proven := proves(equation, anchors, rows)):
                    fitting = anchors.select((before <= _MISFIT * before.min()).nonzero()[:, 0])
                    beliefs = ordered(equation, fitting, beliefs, placement, self._special, anywhere)
                    proven = proves(equation, anchors, rows := self._likeliest(beliefs))
                if proven:
                    places = torch.arange(len(rows), device=rows.device)
                    beliefs = torch.zeros_like(beliefs)
                    beliefs[rows, places] = _PROVEN
                    placement = replace(placement, taken=placement.counts(placement.tokens[rows], places))
                elif errors(equation, anchors, rows).min() < max(_PROGRESS * float(before.min()), _CLOSE):
                    unsettled.append(record)
                self._beliefs[record] = beliefs

    def _likeliest(self, beliefs: torch.Tensor) -> torch.Tensor:
        last = max(SHORTEST - 1, int(beliefs[self._end].argmax()))
        rows = beliefs.masked_fill(~self._ordinary[:, None], -1).argmax(0)[: last + 1]
        rows[0], rows[-1] = self._start, self._end
        return rows
