"""Shifts: moving runs of right tokens that stand a position or two off, which no single repair can do."""

import numpy as np
import torch

from attacks._engine.lengths import SHORTEST
from attacks.untangle.draft import Draft
from attacks.untangle.evaluation import Evaluation
from attacks.untangle.placement import Placement
from attacks.untangle.repair import PRIOR_WEIGHT, Calibration

_SHIFTS = (-2, -1, 0, 1, 2)
_NO_SHIFT = _SHIFTS.index(0)
# For each inserted or deleted slot, in units of the score.
_GAP_PENALTY = 0.25


def realigned(
    evaluation: Evaluation, placement: Placement, calibration: Calibration
) -> tuple[Draft, torch.Tensor]:
    """The shifted draft, and each slot's old index. A slot in a gap is a copy of the one before it."""
    draft, margins = evaluation.draft, calibration.margins(evaluation.scores)
    rows, odds = placement.rows_of(draft.tokens), (placement.probs + placement.rates).log()
    gains = []
    for shift in _SHIFTS:
        moved = (draft.positions + shift).clamp(1, placement.longest - 1) * (draft.positions > 0)
        scores = evaluation.scores_at(moved) if shift else evaluation.scores
        prior = odds[rows, moved] - odds[rows, draft.positions]
        gain = (scores - evaluation.scores) / calibration.scale + PRIOR_WEIGHT * prior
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
    best[0, _NO_SHIFT] = 0
    for slot in range(1, len(gains)):
        for state in range(len(_SHIFTS)):
            options = {(slot - 1, before): -_GAP_PENALTY * (state - before) for before in range(state + 1)}
            for cut in range(1, min(slot, len(_SHIFTS) - state)):
                options[slot - 1 - cut, state + cut] = (
                    -_GAP_PENALTY - losses[slot - cut : slot].clip(min=0).sum()
                )
            source = previous[slot, state] = max(options, key=lambda option: best[option] + options[option])
            best[slot, state] = best[source] + options[source] + gains[slot, state]
    slot, state = len(gains) - 1, int(best[-1].argmax())
    found = [slot]
    while slot:
        position = slot + state
        slot, state = previous[slot, state]
        found += [slot or 1] * (position - slot - state - 1) + [slot]
    return found[::-1] if len(found) >= SHORTEST else list(range(len(gains)))
