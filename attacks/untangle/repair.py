"""Stage 4: other tokens for the slots that explain little."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.placement import Placement
from attacks.untangle.review import Review

_TRIALS_PER_SLOT, _FEWEST_TRIALS = 2.5, 1200
_NARROWEST, _FEWEST_SLOTS = 7, 12
# In the choice of a slot's candidates, beside how much its neighbours ask for each, in deviations.
_PRIOR_WEIGHT, _MISSING_BONUS, _JITTER = 0.8, 1.0, 0.5
_SUREST = 0.995
# In the choice among them, beside the merit. These hold where wrong tokens' merits have the usual spread.
PRIOR_MERIT, _ASKED_MERIT, _INERTIA = 0.04, 0.04, 0.05
_CLEARLY_BETTER, _EXACT_HEAD_START = 0.1, 0.6
_USUAL_SPREAD, _SMALLEST_SCALE = 0.1, 0.01
# In trials, towards no bias.
_SHRINKAGE = 2.0


class Yardstick(NamedTuple):
    # The merit that parts right tokens from wrong ones.
    threshold: float = torch.inf
    # The spread of wrong tokens' merits, as a share of the usual one.
    scale: float = 1.0

    def margins(self, merits: torch.Tensor) -> torch.Tensor:
        return (merits - self.threshold) / self.scale


@dataclass(frozen=True)
class Repair:
    draft: Draft
    merits: torch.Tensor
    yardstick: Yardstick


def repair(
    review: Review,
    placement: Placement,
    asked: torch.Tensor,
    special: SpecialTokens,
    yardstick: Yardstick,
    may_grow: bool,
) -> Repair:
    """Try a shortlist of tokens in each doubtful slot. `asked` is how much its neighbours want each token."""
    draft, (threshold, scale) = review.draft, yardstick
    counts, present = (
        placement.counts(draft.tokens, draft.positions),
        placement.rows_of(draft.tokens)[:, None],
    )
    asked, prior, missing = (
        _standardised(_standardised(asked, 1), 0),
        _log_prior(draft, placement, counts),
        ~counts.any(1),
    )
    hints = PRIOR_MERIT * prior + _ASKED_MERIT * asked
    room = placement.longest - 1 if may_grow else 0
    slots, width = _doubtful_slots(
        review, 2 * scale * hints.gather(1, present)[:, 0], threshold, special, room
    )
    ordinary = (placement.tokens != special.start) & (placement.tokens != special.end)
    if not len(slots) or ordinary.sum() < 2:
        return Repair(draft, review.merits, yardstick)
    promise = (asked + _PRIOR_WEIGHT * prior + _MISSING_BONUS * missing)[slots]
    promise += _JITTER * torch.randn_like(promise)
    promise.masked_fill_(~ordinary, -torch.inf).scatter_(1, present[slots], torch.inf)
    # The present token heads each shortlist.
    shortlist = promise.topk(min(width, int(ordinary.sum()))).indices
    tokens, merits = placement.tokens[shortlist], _merits(review, placement, slots, shortlist, missing)
    if shortlist.shape[1] > 3:
        scale = min(1.0, max(_SMALLEST_SCALE, float(merits[:, 1:].std(1).median()) / _USUAL_SPREAD))
    rival = float(merits.topk(2).values[:, 1].median())
    threshold = rival + max(scale * _CLEARLY_BETTER, (float(review.merits.median()) - rival) / 3)
    # An end token's activations hardly depend on its place, so it stands for "nothing fits here".
    merits[tokens == special.end] = threshold
    scores = merits + scale * hints[slots].gather(1, shortlist)
    gains, choices = (scores - scores[:, :1]).max(1)
    new_tokens, new_merits = draft.tokens.clone(), review.merits.clone()
    taken: set[object] = set()
    for row in gains.argsort(descending=True).tolist():
        slot, choice = slots[row], int(choices[row])
        token = int(tokens[row, choice])
        # Several slots may answer to one missing occurrence. It goes to the one that gains most.
        claim = token if missing[shortlist[row, choice]] else (token, int(draft.positions[slot]))
        # A token also fits fairly well beside its true place, so it goes to one slot of a record at a time.
        claims = {claim, (token, "record", int(draft.owners[slot]))}
        if gains[row] > scale * _INERTIA and not claims & taken:
            taken |= claims
            new_tokens[slot], new_merits[slot] = token, merits[row, choice]
    exact = draft.exact & (new_tokens == draft.tokens)
    return Repair(draft._replace(tokens=new_tokens, exact=exact), new_merits, Yardstick(threshold, scale))


def _merits(
    review: Review, placement: Placement, slots: torch.Tensor, shortlist: torch.Tensor, missing: torch.Tensor
) -> torch.Tensor:
    """A token with missing copies earns something wherever it is tried, and that much is taken off."""
    present, rivals = shortlist[:, :1], shortlist[:, 1:]
    tried = review.merits_of(placement.tokens[rivals].flatten(), slots.repeat_interleave(rivals.shape[1]))
    tried = tried.view_as(rivals)
    beyond = tried - tried.mean(1, keepdim=True)
    sums = tried.new_zeros(len(missing)).index_add_(0, rivals.flatten(), beyond.flatten())
    times = rivals.flatten().bincount(minlength=len(missing)) + _SHRINKAGE
    elsewhere = (sums[rivals] - beyond) / (times[rivals] - 1) * ~missing[rivals]
    return torch.cat([review.merits[slots, None] - (sums / times)[present], tried - elsewhere], 1)


def _log_prior(draft: Draft, placement: Placement, counts: torch.Tensor) -> torch.Tensor:
    """The log odds of each token in each slot. A token's place speaks for one slot of that position."""
    others = counts.T[draft.positions] - (draft.tokens[:, None] == placement.tokens).float()
    probs, rates = placement.probs.T[draft.positions], placement.rates.T[draft.positions]
    return torch.where(others > 0, rates / (1 + others), probs / (1 - _SUREST * probs) + rates).log()


def _doubtful_slots(
    review: Review, hints: torch.Tensor, threshold: float, special: SpecialTokens, room: int
) -> tuple[torch.Tensor, int]:
    """The slots to work on, and how many tokens to try in each. Ends before `room` are among them."""
    draft = review.draft
    trials = max(_FEWEST_TRIALS, round(_TRIALS_PER_SLOT * draft.size))
    is_end = draft.tokens == special.end
    free = ((draft.positions > 0) & ~is_end).nonzero()[:, 0]
    ends = ~draft.exact & is_end & (draft.positions < room)
    # An exact placement can be a coincidence, so such slots come last but are not left out.
    merits = (review.merits + _EXACT_HEAD_START * draft.exact)[free]
    doubtful = int((merits < (threshold + review.merits.median()) / 2).sum())
    count = min(max(doubtful, _FEWEST_SLOTS), trials // _NARROWEST)
    # Some chance in the order, or slots that are faint but right would take every turn.
    merits = merits + hints[free]
    order = (merits + 0.2 * merits.std(correction=0) * torch.randn_like(merits)).argsort()
    return torch.cat([free[order[:count]], ends.nonzero()[:, 0]]), trials // count


def _standardised(table: torch.Tensor, axis: int) -> torch.Tensor:
    return (table - table.mean(axis, keepdim=True)) / (table.std(axis, keepdim=True) + 1e-12)
