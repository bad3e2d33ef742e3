"""Stage 4: other tokens for the slots that explain little."""

from dataclasses import dataclass

import torch

from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.placement import Placement
from attacks.untangle.review import Review

_TRIALS_PER_SLOT, _FEWEST_TRIALS = 4, 1500
_NARROWEST, _FEWEST_SLOTS = 10, 12
# In the choice of a slot's candidates, beside how much its neighbours ask for each, in deviations.
_PRIOR_WEIGHT, _MISSING_BONUS, _JITTER = 0.7, 1.0, 0.5
_UNSEEN, _SUREST = 0.2, 0.995
# In the choice among them, beside the merit.
PRIOR_MERIT, _ASKED_MERIT = 0.03, 0.01
_CLEARLY_BETTER, _EXACT_HEAD_START = 0.1, 0.3


@dataclass(frozen=True)
class Repair:
    draft: Draft
    merits: torch.Tensor
    # The merit that parts right tokens from wrong ones.
    threshold: float


def repair(
    review: Review,
    placement: Placement,
    wanted: torch.Tensor,
    special: SpecialTokens,
    threshold: float,
    may_grow: bool,
) -> Repair:
    """Try a shortlist of tokens in each doubtful slot. `wanted` is the input that its neighbours ask for."""
    draft = review.draft
    slots, width = _doubtful_slots(review, threshold, special, placement.longest - 1 if may_grow else 0)
    if not len(slots):
        return Repair(draft, review.merits, threshold)
    counts = placement.counts(draft.tokens, draft.positions)
    prior, missing = _log_prior(draft, placement, counts, slots), ~counts.any(1)
    asked = wanted[slots] @ review.encoder.embed(placement.tokens, torch.ones_like(placement.tokens)).T
    asked = (asked - asked.mean(1, keepdim=True)) / (asked.std(1, keepdim=True) + 1e-12)
    promise = asked + _PRIOR_WEIGHT * prior + _MISSING_BONUS * missing + _JITTER * torch.randn_like(asked)
    ordinary = (placement.tokens != special.start) & (placement.tokens != special.end)
    promise.masked_fill_(~ordinary, -torch.inf).masked_fill_(
        draft.tokens[slots, None] == placement.tokens, 1e3
    )
    shortlist = promise.topk(min(width, int(ordinary.sum()))).indices
    tokens = placement.tokens[shortlist]
    merits = review.merits_of(tokens.flatten(), slots.repeat_interleave(tokens.shape[1])).view_as(tokens)
    if tokens.shape[1] > 1:
        rival = float(merits.topk(2).values[:, 1].median())
        threshold = rival + max(_CLEARLY_BETTER, (float(review.merits.median()) - rival) / 3)
    # An end token's activations hardly depend on its place, so it stands for "nothing fits here".
    merits[tokens == special.end] = threshold
    scores = merits + (PRIOR_MERIT * prior + _ASKED_MERIT * asked).gather(1, shortlist)
    # The present token heads each shortlist.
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
        if gains[row] > 0 and not claims & taken:
            taken |= claims
            new_tokens[slot], new_merits[slot] = token, merits[row, choice]
    exact = draft.exact & (new_tokens == draft.tokens)
    return Repair(draft._replace(tokens=new_tokens, exact=exact), new_merits, threshold)


def _log_prior(draft: Draft, placement: Placement, counts: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """The log odds of each token in each slot. A token's place speaks for one slot of that position."""
    positions, probs = draft.positions[slots], placement.probs.T
    others = counts.T[positions] - (draft.tokens[slots, None] == placement.tokens).float()
    repeats = placement.repeats()
    return torch.where(others > 0, repeats, probs[positions] + _UNSEEN * repeats).clamp_max(_SUREST).logit()


def _doubtful_slots(
    review: Review, threshold: float, special: SpecialTokens, room: int
) -> tuple[torch.Tensor, int]:
    """The slots to work on, and how many tokens to try in each. Ends before `room` are among them."""
    draft = review.draft
    trials = max(_FEWEST_TRIALS, _TRIALS_PER_SLOT * draft.size)
    is_end = draft.tokens == special.end
    free = ((draft.positions > 0) & ~is_end).nonzero()[:, 0]
    ends = ~draft.exact & is_end & (draft.positions < room)
    # An exact placement can be a coincidence, so such slots come last but are not left out.
    merits = (review.merits + _EXACT_HEAD_START * draft.exact)[free]
    doubtful = int((merits < (threshold + review.merits.median()) / 2).sum())
    count = min(max(doubtful, _FEWEST_SLOTS), trials // _NARROWEST)
    # Some chance in the order, or slots that are faint but right would take every turn.
    order = (merits + 0.2 * review.merits.std() * torch.randn_like(merits)).argsort()
    return torch.cat([free[order[:count]], ends.nonzero()[:, 0]]), trials // count
