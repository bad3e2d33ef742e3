"""Stage 4: other tokens for the cells that explain little."""

from dataclasses import dataclass

import torch

from attacks.untangle.draft import Draft, Marks
from attacks.untangle.placement import Placement
from attacks.untangle.review import Review

_TRIALS_PER_CELL, _FEWEST_TRIALS = 4, 1500
_NARROWEST, _FEWEST_CELLS = 10, 12
# In the choice of a cell's candidates, beside how much its neighbours ask for each, in deviations.
_PRIOR_WEIGHT, _MISSING_BONUS, _JITTER = 0.7, 1.0, 0.5
_UNSEEN, _SUREST = 0.2, 0.995
# In the choice among them, beside the merit.
PRIOR_MERIT, _ASKED_MERIT = 0.03, 0.01
_CLEARLY_BETTER, _PINNED_HEAD_START = 0.1, 0.3


@dataclass(frozen=True)
class Repair:
    draft: Draft
    merits: torch.Tensor
    # The merit that parts right tokens from wrong ones.
    bar: float


def repair(
    review: Review, placement: Placement, wanted: torch.Tensor, marks: Marks, bar: float, may_grow: bool
) -> Repair:
    """Try a shortlist of tokens in each doubtful cell. `wanted` is the input that its neighbours ask for."""
    draft = review.draft
    cells, width = _doubtful_cells(review, bar, marks, placement.longest - 1 if may_grow else 0)
    if not len(cells):
        return Repair(draft, review.merits, bar)
    counts = placement.counts(draft.tokens, draft.positions)
    prior, missing = _log_prior(draft, placement, counts, cells), ~counts.any(1)
    asked = wanted[cells] @ review.encoder.embed(placement.tokens, torch.ones_like(placement.tokens)).T
    asked = (asked - asked.mean(1, keepdim=True)) / (asked.std(1, keepdim=True) + 1e-12)
    promise = asked + _PRIOR_WEIGHT * prior + _MISSING_BONUS * missing + _JITTER * torch.randn_like(asked)
    ordinary = (placement.tokens != marks.start) & (placement.tokens != marks.end)
    promise.masked_fill_(~ordinary, -torch.inf).masked_fill_(
        draft.tokens[cells, None] == placement.tokens, 1e3
    )
    shortlist = promise.topk(min(width, int(ordinary.sum()))).indices
    tokens = placement.tokens[shortlist]
    merits = review.merits_of(tokens.flatten(), cells.repeat_interleave(tokens.shape[1])).view_as(tokens)
    if tokens.shape[1] > 1:
        rival = float(merits.topk(2).values[:, 1].median())
        bar = rival + max(_CLEARLY_BETTER, (float(review.merits.median()) - rival) / 3)
    # An end token's activations hardly depend on its place, so it stands for "nothing fits here".
    merits[tokens == marks.end] = bar
    scores = merits + (PRIOR_MERIT * prior + _ASKED_MERIT * asked).gather(1, shortlist)
    # The present token heads each shortlist.
    gains, choices = (scores - scores[:, :1]).max(1)
    new_tokens, new_merits = draft.tokens.clone(), review.merits.clone()
    taken: set[object] = set()
    for row in gains.argsort(descending=True).tolist():
        cell, choice = cells[row], int(choices[row])
        token = int(tokens[row, choice])
        # Several cells may answer to one missing occurrence. It goes to the one that gains most.
        claim = token if missing[shortlist[row, choice]] else (token, int(draft.positions[cell]))
        # A token also fits fairly well beside its true place, so it goes to one cell of a record at a time.
        claims = {claim, (token, "record", int(draft.owners[cell]))}
        if gains[row] > 0 and not claims & taken:
            taken |= claims
            new_tokens[cell], new_merits[cell] = token, merits[row, choice]
    pinned = draft.pinned & (new_tokens == draft.tokens)
    return Repair(draft._replace(tokens=new_tokens, pinned=pinned), new_merits, bar)


def _log_prior(draft: Draft, placement: Placement, counts: torch.Tensor, cells: torch.Tensor) -> torch.Tensor:
    """The log odds of each token in each cell. A token's place speaks for one cell of that position."""
    positions, chances = draft.positions[cells], placement.chances.T
    others = counts.T[positions] - (draft.tokens[cells, None] == placement.tokens).float()
    repeats = placement.repeats()
    return torch.where(others > 0, repeats, chances[positions] + _UNSEEN * repeats).clamp_max(_SUREST).logit()


def _doubtful_cells(review: Review, bar: float, marks: Marks, room: int) -> tuple[torch.Tensor, int]:
    """The cells to work on, and how many tokens to try in each. Ends before `room` are among them."""
    draft = review.draft
    trials = max(_FEWEST_TRIALS, _TRIALS_PER_CELL * draft.size)
    is_end = draft.tokens == marks.end
    free = ((draft.positions > 0) & ~is_end).nonzero()[:, 0]
    ends = ~draft.pinned & is_end & (draft.positions < room)
    # Now and then a token is pinned by chance, so pinned cells come last but are not left out.
    merits = (review.merits + _PINNED_HEAD_START * draft.pinned)[free]
    doubtful = int((merits < (bar + review.merits.median()) / 2).sum())
    count = min(max(doubtful, _FEWEST_CELLS), trials // _NARROWEST)
    # Some chance in the order, or cells that are faint but right would take every turn.
    order = (merits + 0.2 * review.merits.std() * torch.randn_like(merits)).argsort()
    return torch.cat([free[order[:count]], ends.nonzero()[:, 0]]), trials // count
