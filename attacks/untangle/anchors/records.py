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
from attacks.untangle.certify import Recovered, uncertified
from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.placement import MAX_PROBABILITY, Placement
from fedsim import AttackContext

_SWEEPS, _PASSES = 3, 3
# A record is ordered again if its error fell to this share, or is below this size.
_PROGRESS, _SMALL_ERROR = 0.9, 0.05
# An anchor with this multiple of the best one's error is left out. It may stand in two records.
_OUTLIER_RATIO = 5.0
# How many of a record's likeliest tokens may fill a position, and the prior's share in its beliefs.
_CHOICES, _SMOOTHING = 3, 1e-3
# A record's weight reaches 1 where it explains this share of its anchors' gradients.
# Above the second figure, the search starts from it.
_FULL_WEIGHT_SHARE, _RELIABLE_WEIGHT = 0.4, 0.5
_CERTIFIED_BELIEF = 1e6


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
        # For each record that has anchors: those anchors, and its beliefs, with the axes (token, position).
        self._members: list[Anchors] = []
        self._beliefs: list[torch.Tensor] = []
        self._group(len(lengths))
        self._order(context)
        explained = [
            1 - errors(equation, members, self._likeliest(beliefs)).median().square()
            for members, beliefs in zip(self._members, self._beliefs, strict=True)
        ]
        self._weights = (torch.stack(explained) / _FULL_WEIGHT_SHARE).clamp(0, 1)
        # For each record of the draft, whether it is likely to be mostly right.
        self.reliable = F.pad(self._weights, (0, len(lengths) - len(explained))) > _RELIABLE_WEIGHT
        self.draft = self._draft(lengths, granted)
        self.found = self._found()

    def proves(self, tokens: torch.Tensor) -> bool:
        return proves(self._equation, self._anchors, self._placement.rows_of(tokens))

    def same_group(self, draft: Draft) -> torch.Tensor:
        """The pairs of slots that hold anchors of one group."""
        groups = torch.full_like(self._placement.exact, -1, dtype=torch.long)
        for group, anchors in enumerate(self._members):
            groups[anchors.rows, anchors.positions] = group
        slot_groups = groups[self._placement.rows_of(draft.tokens), draft.positions]
        return (
            (slot_groups[:, None] == slot_groups)
            & (slot_groups >= 0)
            & (draft.positions[:, None] != draft.positions)
        )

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
        """Records without anchors get the lengths and the tokens that the others leave over."""
        placement, sizes = self._placement, [len(self._likeliest(table)) for table in self._beliefs]
        matched = linear_sum_assignment([[(size - length) ** 2 for length in lengths] for size in sizes])[1]
        sizes = [lengths[index] for index in matched] if granted else sizes
        sizes += [length for index, length in enumerate(lengths) if index not in matched]
        ends = placement.tokens.new_tensor(sizes) - 1
        table = ends.new_full((len(sizes), max(sizes)), self._end)
        table[:, 0] = self._start
        for position in range(1, max(sizes) - 1):
            table[ends > position, position] = self._column(position, ends > position)
        owners, positions = (torch.arange(max(sizes), device=ends.device) <= ends[:, None]).nonzero().T
        rows = table[owners, positions]
        cells = rows * max(sizes) + positions
        exact = placement.exact[rows, positions] & (cells.bincount()[cells] == 1)
        return Draft(placement.tokens[rows], positions, owners, exact | (positions == 0))

    def _found(self) -> list[Recovered]:
        """Confidence is the mean belief in a record's tokens, times the record's weight."""
        draft, found = self.draft, list[Recovered]()
        for record, slots in enumerate(draft.records()):
            tokens, belief = draft.tokens[slots], 0.0
            if record < len(self._beliefs):
                cells = self._placement.rows_of(tokens), draft.positions[slots]
                belief = float(
                    self._beliefs[record][cells][1:-1].mean().nan_to_num().clamp_max(1)
                    * self._weights[record]
                )
            proven = Recovered(tokens.tolist(), 1.0, True)
            is_new = proven not in found and self.proves(tokens)
            found.append(proven if is_new else uncertified(proven.tokens, belief))
        return found

    def _column(self, position: int, alive: torch.Tensor) -> torch.Tensor:
        """Assigns a token to each record at this position. A placed token's first copy gets a bonus."""
        probs, rates = self._placement.probs[:, position], self._placement.rates[:, position]
        prior, most = F.normalize((probs + rates) * self._ordinary, p=1, dim=0), int(self._ordinary.sum())
        anchored = [table[:, position] * self._ordinary for table in self._beliefs]
        beliefs = torch.stack(anchored + [prior] * (len(alive) - len(anchored)))[alive] + _SMOOTHING * prior
        choices = beliefs.topk(min(_CHOICES, most)).indices.flatten()
        firsts = torch.cat([choices, prior.topk(min(len(beliefs), most)).indices]).unique()
        bonus = torch.cat(
            [-(1 - MAX_PROBABILITY * probs[firsts]).log(), (rates / (probs + rates))[choices].log()]
        )
        rows = torch.cat([firsts, choices])
        return rows[linear_sum_assignment((beliefs[:, rows].log() + bonus).cpu().numpy(), maximize=True)[1]]

    def _order(self, context: AttackContext) -> None:
        equation, placement, unsettled = self._equation, self._placement, list(range(len(self._beliefs)))
        every = torch.arange(len(placement.tokens), device=placement.tokens.device)
        all_keys = equation.keys(every, torch.full_like(every, placement.longest // 3))
        for _ in range(_PASSES):
            waiting, unsettled = unsettled, []
            for record in waiting:
                if context.out_of_time():
                    return
                anchors, beliefs = self._members[record], self._beliefs[record]
                rows = self._likeliest(beliefs)
                before = errors(equation, anchors, rows)
                if not (proven := proves(equation, anchors, rows)):
                    fitting = anchors.select((before <= _OUTLIER_RATIO * before.min()).nonzero()[:, 0])
                    beliefs = ordered(equation, fitting, beliefs, placement, self._special, all_keys)
                    proven = proves(equation, anchors, rows := self._likeliest(beliefs))
                if proven:
                    places = torch.arange(len(rows), device=rows.device)
                    beliefs = torch.zeros_like(beliefs)
                    beliefs[rows, places] = _CERTIFIED_BELIEF
                    placement = replace(placement, taken=placement.counts(placement.tokens[rows], places))
                elif errors(equation, anchors, rows).min() < max(
                    _PROGRESS * float(before.min()), _SMALL_ERROR
                ):
                    unsettled.append(record)
                self._beliefs[record] = beliefs

    def _likeliest(self, beliefs: torch.Tensor) -> torch.Tensor:
        last = max(SHORTEST - 1, int(beliefs[self._end].argmax()))
        rows = beliefs.masked_fill(~self._ordinary[:, None], -1).argmax(0)[: last + 1]
        rows[0], rows[-1] = self._start, self._end
        return rows
