"""Repair: other tokens for the slots that explain little of the spans."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.evaluation import Evaluation
from attacks.untangle.placement import MAX_PROBABILITY, Placement

_TRIALS_PER_SLOT, _MIN_TRIALS = 2.5, 1200
_MIN_SHORTLIST, _MIN_SLOTS = 7, 12
# For ranking a slot's shortlist, in standard deviations of `value_match`.
_SHORTLIST_PRIOR_WEIGHT, _MISSING_BONUS, _JITTER = 0.8, 1.0, 0.5
# For choosing within a shortlist, in units of the score at `_REFERENCE_SPREAD`.
PRIOR_WEIGHT, _VALUE_WEIGHT, _MIN_GAIN = 0.04, 0.04, 0.05
SCORE_MARGIN, _EXACT_BONUS = 0.1, 0.6
_REFERENCE_SPREAD, _MIN_SCALE = 0.1, 0.01
# Pseudo-counts that shrink the estimate of a token's bias towards zero.
_SHRINKAGE = 2.0


class Calibration(NamedTuple):
    # The score that separates right tokens from wrong ones.
    threshold: float = torch.inf
    # The spread of wrong tokens' scores, over `_REFERENCE_SPREAD`.
    scale: float = 1.0

    def margins(self, scores: torch.Tensor) -> torch.Tensor:
        return (scores - self.threshold) / self.scale


@dataclass(frozen=True)
class Repair:
    draft: Draft
    scores: torch.Tensor
    calibration: Calibration


def repair(
    evaluation: Evaluation,
    placement: Placement,
    value_match: torch.Tensor,
    special: SpecialTokens,
    calibration: Calibration,
    may_grow: bool,
) -> Repair:
    """Try a shortlist of tokens in each slot that fits badly.

    `value_match` says how well each token's attention values match each slot's descent direction.
    """
    draft, (threshold, scale) = evaluation.draft, calibration
    counts, present = (
        placement.counts(draft.tokens, draft.positions),
        placement.rows_of(draft.tokens)[:, None],
    )
    value_match, prior, missing = (
        _standardised(_standardised(value_match, 1), 0),
        _log_prior(draft, placement, counts),
        placement.is_missing(counts),
    )
    bonuses = PRIOR_WEIGHT * prior + _VALUE_WEIGHT * value_match
    max_position = placement.longest - 1 if may_grow else 0
    slots, width = _doubtful_slots(
        evaluation, 2 * scale * bonuses.gather(1, present)[:, 0], threshold, special, max_position
    )
    ordinary = (placement.tokens != special.start) & (placement.tokens != special.end)
    if not len(slots) or ordinary.sum() < 2:
        return Repair(draft, evaluation.scores, calibration)
    priority = (value_match + _SHORTLIST_PRIOR_WEIGHT * prior + _MISSING_BONUS * missing)[slots]
    priority += _JITTER * torch.randn_like(priority)
    priority.masked_fill_(~ordinary, -torch.inf).scatter_(1, present[slots], torch.inf)
    # The present token heads each shortlist.
    shortlist = priority.topk(min(width, int(ordinary.sum()))).indices
    tokens, scores = (
        placement.tokens[shortlist],
        _trial_scores(evaluation, placement, slots, shortlist, missing),
    )
    if shortlist.shape[1] > 3:
        scale = min(1.0, max(_MIN_SCALE, float(scores[:, 1:].std(1).median()) / _REFERENCE_SPREAD))
    rival = float(scores.topk(2).values[:, 1].median())
    threshold = rival + max(scale * SCORE_MARGIN, (float(evaluation.scores.median()) - rival) / 3)
    # An end token fits anywhere, so it gets the threshold: it stays only if no other token fits.
    scores[tokens == special.end] = threshold
    totals = scores + scale * bonuses[slots].gather(1, shortlist)
    gains, choices = (totals - totals[:, :1]).max(1)
    new_tokens, new_scores = draft.tokens.clone(), evaluation.scores.clone()
    taken: set[object] = set()
    for row in gains.argsort(descending=True).tolist():
        slot, choice = slots[row], int(choices[row])
        token = int(tokens[row, choice])
        # Several slots may claim one missing occurrence. It goes to the one that gains most.
        claim = token if missing[shortlist[row, choice]] else (token, int(draft.positions[slot]))
        # A token also fits fairly well beside its true place, so it goes to one slot of a record at a time.
        claims = {claim, (token, "record", int(draft.owners[slot]))}
        if gains[row] > scale * _MIN_GAIN and not claims & taken:
            taken |= claims
            new_tokens[slot], new_scores[slot] = token, scores[row, choice]
    exact = draft.exact & (new_tokens == draft.tokens)
    return Repair(draft._replace(tokens=new_tokens, exact=exact), new_scores, Calibration(threshold, scale))


def _trial_scores(
    evaluation: Evaluation,
    placement: Placement,
    slots: torch.Tensor,
    shortlist: torch.Tensor,
    missing: torch.Tensor,
) -> torch.Tensor:
    """Each shortlisted token's score, less its bias: one with missing copies scores well in any slot."""
    present, rivals = shortlist[:, :1], shortlist[:, 1:]
    tried = evaluation.scores_of(placement.tokens[rivals].flatten(), slots.repeat_interleave(rivals.shape[1]))
    tried = tried.view_as(rivals)
    excess = tried - tried.mean(1, keepdim=True)
    sums = tried.new_zeros(len(missing)).index_add_(0, rivals.flatten(), excess.flatten())
    times = rivals.flatten().bincount(minlength=len(missing)) + _SHRINKAGE
    bias = (sums[rivals] - excess) / (times[rivals] - 1) * ~missing[rivals]
    return torch.cat([evaluation.scores[slots, None] - (sums / times)[present], tried - bias], 1)


def _log_prior(draft: Draft, placement: Placement, counts: torch.Tensor) -> torch.Tensor:
    """The log odds of each token in each slot. A placement supports only one copy at its position."""
    others = counts.T[draft.positions] - (draft.tokens[:, None] == placement.tokens).float()
    probs, rates = placement.probs.T[draft.positions], placement.rates.T[draft.positions]
    return torch.where(others > 0, rates / (1 + others), probs / (1 - MAX_PROBABILITY * probs) + rates).log()


def _doubtful_slots(
    evaluation: Evaluation, bonuses: torch.Tensor, threshold: float, special: SpecialTokens, max_position: int
) -> tuple[torch.Tensor, int]:
    """The slots to repair, with the ends before `max_position`, and the length of their shortlists."""
    draft = evaluation.draft
    trials = max(_MIN_TRIALS, round(_TRIALS_PER_SLOT * draft.size))
    is_end = draft.tokens == special.end
    free = ((draft.positions > 0) & ~is_end).nonzero()[:, 0]
    ends = ~draft.exact & is_end & (draft.positions < max_position)
    # An exact placement can be a coincidence, so such slots come last but are not left out.
    scores = (evaluation.scores + _EXACT_BONUS * draft.exact)[free]
    doubtful = int((scores < (threshold + evaluation.scores.median()) / 2).sum())
    count = min(max(doubtful, _MIN_SLOTS), trials // _MIN_SHORTLIST)
    # Jitter, or right slots with small gradients would be chosen in every round.
    scores = scores + bonuses[free]
    order = (scores + 0.2 * scores.std(correction=0) * torch.randn_like(scores)).argsort()
    return torch.cat([free[order[:count]], ends.nonzero()[:, 0]]), trials // count


def _standardised(table: torch.Tensor, axis: int) -> torch.Tensor:
    return (table - table.mean(axis, keepdim=True)) / (table.std(axis, keepdim=True) + 1e-12)
