"""Moving runs of slots that read right but stand a position or two off. No single repair can do that."""

import numpy as np
import torch

from attacks._engine.lengths import SHORTEST
from attacks.untangle.draft import Draft
from attacks.untangle.placement import Placement
from attacks.untangle.repair import PRIOR_MERIT, Yardstick
from attacks.untangle.review import Review

_SHIFTS = (-2, -1, 0, 1, 2)
_STILL = _SHIFTS.index(0)
# The price of each gap or cut, in merit.
_BREAK = 0.25


def realigned(review: Review, placement: Placement, yardstick: Yardstick) -> tuple[Draft, torch.Tensor]:
    """Also returns the old slot that each one is. A slot in a gap is a copy of the one before it."""
    draft, margins = review.draft, yardstick.margins(review.merits)
    rows, odds = placement.rows_of(draft.tokens), (placement.probs + placement.rates).log()
    gains = []
    for shift in _SHIFTS:
        moved = (draft.positions + shift).clamp(1, placement.longest - 1) * (draft.positions > 0)
        merits = review.merits_at(moved) if shift else review.merits
        prior = odds[rows, moved] - odds[rows, draft.positions]
        gain = (merits - review.merits) / yardstick.scale + PRIOR_MERIT * prior
        barred = (moved != draft.positions + shift) | (draft.exact & bool(shift))
        gains.append(gain.masked_fill(barred, -torch.inf))
    table = torch.stack(gains, 1).cpu().numpy()
    losses = margins.masked_fill(draft.exact, torch.inf).cpu().numpy()
    records = [slots[_aligned(table[slots.tolist()], losses[slots.tolist()])] for slots in draft.records()]
    sources = torch.cat(records)
    positions = torch.cat([torch.arange(len(slots), device=sources.device) for slots in records])
    kept = draft.select(sources)
    return kept._replace(positions=positions, exact=kept.exact & (kept.positions == positions)), sources


def _aligned(gains: np.ndarray, losses: np.ndarray) -> list[int]:
    """A record's slot for each position, by Viterbi's algorithm over each slot's shift."""
    best, previous = np.full(gains.shape, -np.inf), {}
    best[0, _STILL] = 0
    for slot in range(1, len(gains)):
        for state in range(len(_SHIFTS)):
            options = {(slot - 1, before): -_BREAK * (state - before) for before in range(state + 1)}
            for cut in range(1, min(slot, len(_SHIFTS) - state)):
                options[slot - 1 - cut, state + cut] = -_BREAK - losses[slot - cut : slot].clip(min=0).sum()
            source = previous[slot, state] = max(options, key=lambda each: best[each] + options[each])
            best[slot, state] = best[source] + options[source] + gains[slot, state]
    slot, state = len(gains) - 1, int(best[-1].argmax())
    found = [slot]
    while slot:
        position = slot + state
        slot, state = previous[slot, state]
        found += [slot or 1] * (position - slot - state - 1) + [slot]
    return found[::-1] if len(found) >= SHORTEST else list(range(len(gains)))
